"""The summary of a finished command. Who is visible and which files need review come first."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from blurguard.cli.display import escape_text, print_error, print_json, print_line, stdout_console
from blurguard.cli.shell_quoting import quote_posix, quote_windows
from blurguard.pipeline.result import Result
from blurguard.pipeline.withdrawal import describe_withdrawal
from blurguard.utils.text import format_count, format_time_ranges, format_truncated_list

MAX_LISTED_ITEMS = 5
STATUS_LABELS = {"done": "done", "skipped": "already up to date", "failed": "failed"}
VERDICT_LABELS = {"keep": "kept", "hide": "hidden"}


def format_review_command(input_path: Path, output_path: Path | None) -> str:
    """Return the `review` command for `input_path` and `output_path`, quoted for the shell."""
    arguments = ["blurguard", "review", _format_path_argument(input_path)]
    if output_path:
        arguments += ["-o", _format_path_argument(output_path)]
    quote = quote_windows if os.name == "nt" else quote_posix
    return " ".join(quote(argument, stdout_console.encoding) for argument in arguments)


def _format_path_argument(path: Path) -> str:
    """Return `path` in a form that cannot be parsed as an option."""
    return f".{os.sep}{path}" if str(path).startswith("-") else str(path)


def print_summary(
    results: list[Result],
    as_json: bool,
    review_commands: Sequence[str] = (),
    ignored_files: Sequence[Path] = (),
) -> None:
    """Print `results` and `ignored_files` as text or JSON, with failures on stderr.

    `review_commands` are suggested if any file needs review.
    """
    successes = [result for result in results if result.ok]
    if as_json:
        files = [result.as_json() for result in results]
        print_json({"files": files, "passed_over": [str(path) for path in ignored_files]})
    elif successes:
        _print_visible_people(successes)
        _print_review_advice(successes, review_commands)
        for result in successes:
            _print_result(result)
    for result in results:
        if not result.ok:
            print_error(f"{result.source}: {result.error}")
    if not as_json:
        _print_omissions(results, ignored_files)
        if len(results) > 1:
            _print_totals(results)


def _print_visible_people(results: list[Result]) -> None:
    visible_results = [result for result in results if result.visible]
    if not visible_results:
        print_line("Nobody stays visible.", "bold")
        return
    person_count = sum(len(result.visible) for result in visible_results)
    line = f"Visible: {format_count(person_count, 'person', 'people')}"
    if len(results) > 1:
        line += f", in {len(visible_results)} of {format_count(len(results), 'file')}"
    print_line(f"{line}.", "bold")
    if contact_sheet := visible_results[0].contact_sheet:
        print_line(f"  see their faces: {contact_sheet}")


def _print_review_advice(results: list[Result], review_commands: Sequence[str]) -> None:
    if flagged_results := [result for result in results if result.needs_review]:
        file_count = format_count(len(flagged_results), "file")
        print_line(f"Look at {file_count} before you upload:", "bold yellow")
        for result in flagged_results:
            reasons = [reason.text for reason in result.review_reasons]
            print_line(f"  {result.source}: {format_truncated_list(reasons, 2, '; ')}")
        for command in review_commands:
            stdout_console.print(Text(f"  {command}", "cyan"))  # escaped for the shell already
    else:
        print_line("No close calls.", "green")
    stdout_console.print()


def _print_result(result: Result) -> None:
    destination = f" -> {result.output}" if result.output else ""
    status = " (already up to date)" if result.status == "skipped" else ""
    stdout_console.print(escape_text(result.source, "bold") + escape_text(destination + status))
    stdout_console.print(
        escape_text(f"  {result.kept} kept", "green")
        + escape_text(f", {result.hidden} hidden, ")
        + escape_text(f"{len(result.uncertain)} uncertain", "yellow" if result.uncertain else "")
    )
    if result.visible and result.frames > 1:
        appearances = [
            f"{person.label} at {format_time_ranges(person.spans, 2)}" for person in result.visible
        ]
        print_line(f"  visible: {format_truncated_list(appearances, MAX_LISTED_ITEMS, '; ')}")
    if result.corrections:
        corrections = [
            f"person {correction.person} {VERDICT_LABELS[correction.verdict]}"
            for correction in result.corrections
        ]
        text = format_truncated_list(corrections, MAX_LISTED_ITEMS)
        print_line(f"  your corrections applied: {text}", "cyan")
    for notice in result.notices:
        print_line(f"  {notice}", "yellow")
    if result.dropped:
        print_line(f"  dropped: {'; '.join(result.dropped)}", "dim")
    if result.plan:
        print_line(f"  plan: {result.plan}", "dim")


def _print_omissions(results: list[Result], ignored_files: Sequence[Path]) -> None:
    """Print the withdrawn outputs, the notices of failed files, and `ignored_files`."""
    for result in results:
        for paths in result.withdrawn_to.items():
            sentence = describe_withdrawal(*paths)
            print_line(sentence[0].upper() + sentence[1:], "yellow")
        if not result.ok:
            for notice in result.notices:
                print_line(f"{result.source}: {notice}", "yellow")
    if ignored_files:
        file_count = format_count(len(ignored_files), "file")
        names = format_truncated_list([path.name for path in ignored_files], MAX_LISTED_ITEMS)
        print_line(f"Passed over {file_count} with no video or photo: {names}")


def _print_totals(results: list[Result]) -> None:
    counts = Counter[str](result.status for result in results)
    totals = [f"{counts[key]} {label}" for key, label in STATUS_LABELS.items() if counts[key]]
    review_count = sum(result.needs_review for result in results)
    review_text = f"; {review_count} to look at, listed above" if review_count else ""
    print_line(f"{format_count(len(results), 'file')}: {', '.join(totals)}{review_text}", "bold")
