"""The `blurguard` entry point and its exit statuses.

This module imports almost nothing, so that the signal handlers are installed before slow imports.
"""

import io
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from blurguard.errors import (
    BlurGuardError,
    OutputError,
    UsageError,
    describe_failure,
    describe_import_error,
)

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130


def main() -> None:
    """Install the signal handlers, tune the process, run `sys.argv`, and exit."""
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        raise KeyboardInterrupt

    try:
        signal.signal(signal.SIGTERM, handle_signal)  # clean up as for Ctrl-C
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, handle_signal)
        from blurguard.runtime.tuning import configure_process

        configure_process()
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a name's characters
            sys.stdout.reconfigure(errors="backslashreplace")
        exit_status = run_cli(sys.argv[1:], lambda: bool(received_signals))
    except KeyboardInterrupt:
        exit_status = EXIT_INTERRUPTED
    _discard_unwritable_output()
    sys.exit(exit_status)


def _discard_unwritable_output() -> None:
    """Close stdout if a write has failed, or the interpreter would retry it and print an error."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()


def run_cli(arguments: list[str], is_interrupted: Callable[[], bool] = lambda: False) -> int:
    """Run the command in `arguments`, and return its exit status. It has no process-wide effect.

    `is_interrupted` returns whether a signal has arrived. An error after one is not reported.
    """
    as_json = _has_json_flag(arguments)
    try:
        from blurguard.cli.commands import app

        # Outside standalone mode, Typer raises a usage error instead of printing it.
        return app(arguments, prog_name="blurguard", standalone_mode=not as_json) or 0
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    except Exception as error:  # the last resort: no error may end in a traceback
        # An extension module that is interrupted during its import raises its own error.
        return EXIT_INTERRUPTED if is_interrupted() else _report_error(error, as_json)


def _has_json_flag(arguments: list[str]) -> bool:
    """Search the raw `arguments`, because they may not parse."""
    terminated = [*arguments, "--"]
    return "--json" in terminated[: terminated.index("--")]


def _report_error(error: Exception, as_json: bool) -> int:
    """Print `error` as one line, and return the exit status."""
    from blurguard.cli import display

    exit_status = EXIT_USAGE if isinstance(error, UsageError) else EXIT_FAILURE
    if hasattr(error, "format_message"):  # Typer's error classes differ between its releases
        message, exit_status = error.format_message(), getattr(error, "exit_code", EXIT_USAGE)
    elif isinstance(error, ImportError):
        message = describe_import_error(error)
    elif isinstance(error, OSError) and not isinstance(error, BlurGuardError):
        message = f"{error.filename or 'the system'}: {describe_failure(error)}"
    else:
        message = describe_failure(error)
    if as_json:
        with suppress(OutputError):  # stderr still gets the message
            display.print_json({"error": message})
    display.print_error(message)
    return exit_status
