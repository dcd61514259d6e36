"""Annotated types for the options that several commands share."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option

from blurguard.settings import Codec, Cover, Device, HardwareBackend, Quality, Settings, Style

POLICY_PANEL = "Who is hidden"
OUTPUT_PANEL = "How the output looks"
EXECUTION_PANEL = "How the work is done"

Out = Annotated[
    Path | None, Option("-o", "--out", help="A file if it has a media suffix, or else a folder.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
SourceFile = Annotated[Path | None, Option("--source", help="The plan's video, if it has moved.")]
Verbose = Annotated[
    int,
    Option(
        "-v",
        "--verbose",
        count=True,
        metavar="",
        show_default=False,
        help="Log which path runs, and why, to stderr. Use -vv for more detail.",
    ),
]

Everyone = Annotated[
    bool, Option("--everyone", help="Hide the subjects too.", rich_help_panel=POLICY_PANEL)
]
Keep = Annotated[
    list[str] | None,
    Option(
        metavar="REF",
        help="Always keep this person: a picture, a folder of pictures or a cast name. Repeatable.",
        rich_help_panel=POLICY_PANEL,
    ),
]
Hide = Annotated[
    list[str] | None,
    Option(
        metavar="REF",
        help="Always hide this person, and anyone who might be them. Repeatable.",
        rich_help_panel=POLICY_PANEL,
    ),
]
KeepAbove = Annotated[
    float,
    Option(
        help="Keep people whose probability of being a subject is above this. Higher hides more.",
        rich_help_panel=POLICY_PANEL,
    ),
]
Thorough = Annotated[
    bool,
    Option(
        "--thorough/--no-thorough",
        show_default=False,
        help="Audit every frame, and cover what shows before publishing. Slow.",
        rich_help_panel=POLICY_PANEL,
    ),
]

StyleChoice = Annotated[
    Style,
    Option(
        help="How people are hidden.",
        show_default="saved, or blur",
        rich_help_panel=OUTPUT_PANEL,
    ),
]
CoverChoice = Annotated[
    Cover,
    Option(
        help="Hide each head, or the whole person.",
        show_default="saved, or head",
        rich_help_panel=OUTPUT_PANEL,
    ),
]
Sticker = Annotated[
    Path | None,
    Option(
        metavar="PNG", help="Your own picture for the sticker style.", rich_help_panel=OUTPUT_PANEL
    ),
]
OnlySubjects = Annotated[
    bool,
    Option(
        "--only-subjects/--no-only-subjects",
        show_default=False,
        help="Show only the kept people, over the empty background.",
        rich_help_panel=POLICY_PANEL,
    ),
]
CodecChoice = Annotated[
    Codec, Option(help="The video codec to write.", rich_help_panel=OUTPUT_PANEL)
]
QualityChoice = Annotated[
    Quality,
    Option(
        help="high is visually lossless; master is for further editing.",
        rich_help_panel=OUTPUT_PANEL,
    ),
]
HardwareEncoder = Annotated[
    HardwareBackend | None,
    Option(help="Encode with this hardware, after a trial.", rich_help_panel=OUTPUT_PANEL),
]
Reencode = Annotated[
    bool,
    Option(
        "--reencode",
        help="Encode every frame, even those with nothing to hide.",
        rich_help_panel=OUTPUT_PANEL,
    ),
]

Overwrite = Annotated[
    bool,
    Option(
        "--overwrite",
        help="Replace files that BlurGuard did not write.",
        rich_help_panel=EXECUTION_PANEL,
    ),
]
Models = Annotated[
    Path | None,
    Option(
        envvar="BLURGUARD_MODELS", help="A folder of model files.", rich_help_panel=EXECUTION_PANEL
    ),
]
DeviceChoice = Annotated[
    Device, Option(help="Where the networks run.", rich_help_panel=EXECUTION_PANEL)
]
Jobs = Annotated[
    int | None,
    Option(
        help="Workers, for several files or the segments of a long one.",
        show_default="half the cores",
        rich_help_panel=EXECUTION_PANEL,
    ),
]
Scheduler = Annotated[
    str | None,
    Option(
        metavar="ADDRESS",
        help="Spread the work over this Dask cluster.",
        rich_help_panel=EXECUTION_PANEL,
    ),
]


def build_settings(context: Context) -> Settings:
    """Return the `Settings` from the options in `context` that the user passed."""
    values: dict[str, Any] = {
        field.name: context.params[field.name]
        for field in fields(Settings)
        if (source := context.get_parameter_source(field.name)) and source.name != "DEFAULT"
    }
    return Settings(**values)
