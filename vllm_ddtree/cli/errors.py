"""What a command says when it cannot go on."""


class CommandError(Exception):
    """One line that names the cause and the fix."""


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
