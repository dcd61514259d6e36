"""Terminal output: lines, tables, progress bars and log records.

Text goes through `escape_text`, so a file name is never read as markup or as a control sequence.
"""

import json
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from blurguard.errors import OutputError, describe_cause
from blurguard.progress import STAGE_LABELS, Progress, ProgressCallback
from blurguard.utils.text import format_count

if TYPE_CHECKING:
    from blurguard.settings import Settings

MAX_TABLE_WIDTH_CHARACTERS = 400  # a wrapped table is not valid Markdown
MAX_BAR_NAME_CHARACTERS = 36


@contextmanager
def _translate_stdout_errors() -> Iterator[None]:
    """Raise `OutputError` if stdout is closed, or if the block fails to write to it."""
    try:
        if sys.stdout is None:
            raise OSError("it is closed")
        yield
        sys.stdout.flush()
    except OSError as error:
        raise OutputError(f"standard output cannot be written: {describe_cause(error)}") from error


class _StdoutConsole(Console):
    """A console whose `print` raises `OutputError` on failure."""

    def print(self, *objects: Any, **options: Any) -> None:
        with _translate_stdout_errors():
            super().print(*objects, **options)

    def on_broken_pipe(self) -> None:
        """Raise, where the base class would exit without a message."""
        raise BrokenPipeError("its reader has exited")


stdout_console = _StdoutConsole(soft_wrap=True, highlight=False)
stderr_console = Console(stderr=True, soft_wrap=True, highlight=False)


def escape_text(value: object, style: str = "") -> Text:
    """Return `value` as literal text in `style`, with unprintable characters backslash-escaped."""
    characters = (char if char.isprintable() else ascii(char)[1:-1] for char in str(value))
    return Text("".join(characters), style)


def print_line(value: object, style: str = "") -> None:
    """Print `value` to stdout in `style`."""
    stdout_console.print(escape_text(value, style))


def print_status(value: object, style: str = "dim") -> None:
    """Print `value` to stderr in `style`, above any progress bars."""
    stderr_console.print(escape_text(value, style))


def print_error(message: object) -> None:
    """Print `message` to stderr, as an error."""
    stderr_console.print(escape_text("error: ", "bold red") + escape_text(message))


def print_json(content: Any) -> None:
    """Print `content` to stdout as JSON. Raises `OutputError` on failure."""
    with _translate_stdout_errors():
        sys.stdout.write(json.dumps(content, indent=1) + "\n")


def print_table(rows: list[dict[str, Any]]) -> None:
    """Print `rows` as a Markdown table, for pasting into a report. Floats become percentages."""
    from rich import box
    from rich.table import Table

    table = Table(*(key.replace("_", " ") for key in rows[0]), box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(escape_text(_format_cell(value)) for value in row.values()))
    _StdoutConsole(width=MAX_TABLE_WIDTH_CHARACTERS).print(table)


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{100 * value:.1f}"
    return "-" if value is None else str(value)


class _ConsoleLogHandler(logging.Handler):
    """Prints through the console that draws the progress bars, which then redraws them below."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print_status(f"{record.levelname} {record.name}: {record.getMessage()}")
            if record.exc_info:
                for line in "".join(traceback.format_exception(*record.exc_info)).splitlines():
                    print_status(line)
        except Exception:  # the contract of `Handler.emit`: logging never fails the caller
            self.handleError(record)


@contextmanager
def log_to_stderr(verbosity: int) -> Iterator[None]:
    """Print the package's log records inside the block: INFO at `verbosity` 1, DEBUG above."""
    if not verbosity:
        yield
        return
    logger, handler = logging.getLogger("blurguard"), _ConsoleLogHandler()
    previous_level, previous_propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO if verbosity == 1 else logging.DEBUG)
    logger.propagate = False  # a dependency's root handler would repeat the records, unescaped
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


@contextmanager
def show_progress_bars(file_count: int = 1) -> Iterator[ProgressCallback | None]:
    """Yield a callback that draws a bar per active file, or None if stderr is not a terminal.

    If `file_count` is above 1, another bar counts the finished files.
    """
    if not stderr_console.is_terminal:
        yield None
        return
    from rich import progress as rich

    bars = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(),
        console=stderr_console,
        transient=True,
        refresh_per_second=4,
    )
    tasks: dict[Path, tuple[rich.TaskID, str]] = {}  # each source's bar, and its stage
    lock = Lock()
    with bars:
        total_task = bars.add_task(
            format_count(file_count, "file"), total=file_count, visible=file_count > 1
        )

        def update_bars(event: Progress) -> None:
            with lock:
                task, stage = tasks.get(event.source, (None, None))
                if task is not None and stage != event.stage:
                    bars.remove_task(tasks.pop(event.source)[0])
                if event.stage == "done":
                    bars.advance(total_task)
                    return
                if task is None or stage != event.stage:
                    name = escape_text(event.source.name[-MAX_BAR_NAME_CHARACTERS:])
                    task = bars.add_task(f"{name}  {STAGE_LABELS[event.stage]}", total=1)
                    tasks[event.source] = task, event.stage
                bars.update(task, completed=event.fraction)

        yield update_bars


def fetch_models(settings: "Settings", force_embedder: bool = False) -> None:
    """Run `pipeline.models.fetch_models` with a bar per download, or a line if no terminal."""
    from rich import progress as rich

    from blurguard.pipeline import models

    columns = rich.TextColumn("{task.description}"), rich.BarColumn(), rich.TaskProgressColumn()
    bars = rich.Progress(*columns, console=stderr_console, disable=not stderr_console.is_terminal)
    tasks: dict[str, rich.TaskID] = {}
    with ExitStack() as stack:

        def update_bar(model_name: str, fraction: float) -> None:
            if model_name not in tasks:
                label = f"downloading {model_name}, once"
                tasks[model_name] = bars.add_task(label, total=1)
                if not stderr_console.is_terminal:
                    print_status(label, style="")
                elif len(tasks) == 1:
                    stack.enter_context(bars)
            bars.update(tasks[model_name], completed=fraction)

        models.fetch_models(settings, update_bar, force_embedder)
