"""The `-v` option."""

import io
import json
import logging
import signal
from pathlib import Path

import pytest
from rich.console import Console

from blurguard.cli import commands, display
from blurguard.progress import Progress

logger = logging.getLogger("blurguard.test")


@pytest.fixture
def logging_command(monkeypatch):
    """Make `cast list` log at each level, from the package and from a dependency."""

    def list_members():
        logger.info("opened %s", "[red]a\x1b[2J\n.mp4")
        logger.debug("detail")
        logging.getLogger("dependency").info("unrelated")
        return []

    monkeypatch.setattr("blurguard.recognition.store.list_members", list_members)


@pytest.mark.parametrize(
    "command", [*commands.COMMANDS, *(f"cast {name}" for name in commands.CAST_COMMANDS)]
)
def test_every_command_has_the_option(cli, command):
    assert "--verbose" in cli(*command.split(), "--help").stdout


@pytest.mark.parametrize(
    ("flags", "line_count"), [([], 0), (["-v"], 1), (["--verbose"], 1), (["-vv"], 2)]
)
def test_records_go_to_stderr_as_escaped_text(cli, logging_command, flags, line_count):
    completed = cli("cast", "list", "--json", *flags)
    lines = [r"INFO blurguard.test: opened [red]a\x1b[2J\n.mp4", "DEBUG blurguard.test: detail"]
    assert completed.stderr.splitlines() == lines[:line_count]
    assert json.loads(completed.stdout) == {"cast": []}


def test_run_cli_leaves_no_process_state_even_after_an_error(cli):
    def get_state():
        package_logger = logging.getLogger("blurguard")
        handlers = list(package_logger.handlers)
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        return handlers, package_logger.level, package_logger.propagate, sigterm_handler

    original_state = get_state()
    assert cli("render", "missing.json", "-vv").returncode == 1
    assert get_state() == original_state


def test_a_record_erases_the_progress_bar_and_redraws_it_below(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal = io.StringIO()
    console = Console(file=terminal, force_terminal=True, color_system=None, soft_wrap=True)
    monkeypatch.setattr("blurguard.cli.display.stderr_console", console)
    with display.log_to_stderr(1), display.show_progress_bars() as progress:
        progress(Progress(Path("clip.mp4"), "analyze", 0.5))
        logger.info("message")
    before, after = terminal.getvalue().split("INFO blurguard.test: message\n")
    assert "finding faces" in before and before.endswith("\r\x1b[2K")  # erase line
    assert after.startswith("clip.mp4  finding faces")
