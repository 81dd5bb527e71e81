"""Results go to standard output; progress and notices go to standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

# Prompts, answers and paths may hold brackets and colons, so nothing is read as markup.
_LITERAL = {"markup": False, "emoji": False, "highlight": False}
_errors = Console(stderr=True, **_LITERAL)  # type: ignore[arg-type]
# A table that is piped keeps its rows whole.
_PIPED_WIDTH = 120


def output() -> Console:
    console = Console(**_LITERAL)  # type: ignore[arg-type]
    if not console.is_terminal:
        console.width = max(console.width, _PIPED_WIDTH)
    return console


def notice(text: str) -> None:
    _errors.print(text, style="dim", soft_wrap=True)


def table(title: str | None, *headers: str) -> Table:
    """A name on the left, then figures."""
    made = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD)
    for index, header in enumerate(headers):
        made.add_column(header, justify="right" if index else "left", overflow="fold")
    return made


class Stages:
    """A bar that moves on as each stage begins. Without a terminal, a line a stage."""

    def __init__(self, bar: Progress, total: int) -> None:
        self._bar = bar
        self._task = bar.add_task("", total=total)
        self._begun = 0

    def begin(self, description: str) -> None:
        self._bar.update(self._task, description=description, completed=self._begun, refresh=True)
        self._begun += 1
        if self._bar.disable:
            notice(description)


@contextmanager
def progress(total: int) -> Iterator[Stages]:
    columns = (
        SpinnerColumn(),
        BarColumn(bar_width=20),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # Redrawing takes a core from the engine that is being timed, so it is rare.
    with Progress(
        *columns,
        console=_errors,
        transient=True,
        refresh_per_second=2,
        disable=not _errors.is_terminal,
    ) as bar:
        yield Stages(bar, total)
