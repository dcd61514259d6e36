"""The Typer application. It registers every command, and gives each the `--verbose` option."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from blurguard.cli import display, media_commands, options, tool_commands

Command = Callable[..., None]

# Typer derives options from the functions' parameter names, and help from their docstrings.
COMMANDS: dict[str, Command] = {
    "run": media_commands.run,
    "analyze": media_commands.analyze,
    "render": media_commands.render,
    "review": tool_commands.review,
    "verify": media_commands.verify,
    "export": tool_commands.export,
    "forget": tool_commands.forget,
    "doctor": tool_commands.doctor,
    "train": tool_commands.train,
    "evaluate": tool_commands.evaluate,
}
CAST_COMMANDS: dict[str, Command] = {
    "add": tool_commands.add_member,
    "list": tool_commands.list_members,
    "remove": tool_commands.remove_member,
}


def _add_verbose_option(command: Command) -> Command:
    """Return `command` with a `verbose` parameter, which enables logging while it runs."""

    @wraps(command)
    def run_with_logging(*, verbose: int, **arguments: Any) -> None:
        with display.log_to_stderr(verbose):
            command(**arguments)

    signature = inspect.signature(command)
    verbose = inspect.Parameter(
        "verbose", inspect.Parameter.KEYWORD_ONLY, default=0, annotation=options.Verbose
    )
    run_with_logging.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[*signature.parameters.values(), verbose]
    )
    return run_with_logging


def _build_group(commands: dict[str, Command], **typer_options: Any) -> typer.Typer:
    group = typer.Typer(no_args_is_help=True, **typer_options)
    for name, command in commands.items():
        group.command(name)(_add_verbose_option(command))
    return group


app = _build_group(COMMANDS, pretty_exceptions_enable=False)
app.add_typer(
    _build_group(CAST_COMMANDS, help="Remember people, to name them in --keep and --hide."),
    name="cast",
)


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        display.print_line(f"blurguard {version('blurguard')}")
        raise typer.Exit


@app.callback()
def _handle_root_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Keep the people you meant to film, and hide the passers-by."""
