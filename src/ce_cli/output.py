"""Terminal output: results go to standard output, progress and notes to standard error."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, track
from rich.table import Table

_LOG_PERIOD_SECONDS = 30.0

# Markup is disabled, so that a name such as [red] is printed literally.
stdout_console = Console(markup=False, highlight=False, emoji=False)
stderr_console = Console(stderr=True, markup=False, highlight=False, emoji=False)


def print_result(text: str) -> None:
    stdout_console.print(text, soft_wrap=True)


def print_status(text: str) -> None:
    stderr_console.print(text, soft_wrap=True)


def print_json(document: object) -> None:
    print(json.dumps(document))


def format_file_size(path: Path) -> str:
    return f"{path.stat().st_size / 1e6:.1f} MB"


def track_progress[T](items: Sequence[T], description: str) -> Iterable[T]:
    if not stderr_console.is_terminal:
        return items
    return track(items, description, console=stderr_console, transient=True)


@contextmanager
def open_progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Yields a callback that takes the completed fraction and a description. It updates a bar on
    a terminal, and otherwise prints a line every 30 seconds."""
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn()
    with Progress(*columns, console=stderr_console, disable=not stderr_console.is_terminal) as bar:
        task, last_print_seconds = bar.add_task("starting", total=1), 0.0

        def update_progress(fraction: float, text: str) -> None:
            nonlocal last_print_seconds
            bar.update(task, completed=fraction, description=text)
            if bar.disable and time.monotonic() - last_print_seconds > _LOG_PERIOD_SECONDS:
                print_status(f"{fraction:4.0%} {text}")
                last_print_seconds = time.monotonic()

        yield update_progress


def create_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """The first column is left-aligned for names; the others are right-aligned for numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    return table
