"""Errors as they cross from a child process."""


class ChildError(Exception):
    """Raised in a child, or by its end. The message holds the traceback, if there is one."""

    def __init__(self, message: str, summary: str = "", kind: str = "") -> None:
        super().__init__(message)
        self.summary = summary or message  # one line
        self.kind = kind  # the name of the exception's class


def one_line(error: BaseException) -> str:
    """The message without pydantic's framing, in which vLLM's config errors come."""
    details = getattr(error, "errors", None)
    if callable(details) and (found := details()):
        place = ".".join(map(str, found[0]["loc"]))
        message = found[0]["msg"].removeprefix("Value error, ")
        text = f"{place}: {message}" if place else message
    elif isinstance(error, LookupError | AssertionError) or not str(error):
        text = repr(error)  # these say little without their type
    else:
        text = str(error)
    return " ".join(text.split())
