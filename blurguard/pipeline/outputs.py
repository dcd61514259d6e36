"""Jobs, and their output paths."""

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from blurguard.errors import UsageError
from blurguard.media import formats
from blurguard.settings import Codec
from blurguard.utils.filesystem import is_directory

OUTPUT_MARKER = ".blurguard"  # in the name of an output that is written beside its source


@dataclass(frozen=True)
class Batch:
    """What the jobs of one command share."""

    inputs: frozenset[str] = frozenset()  # every source, as `normalize_path` returns it
    id: str = field(default_factory=secrets.token_hex)  # its jobs share directory listings


@dataclass(frozen=True)
class Job:
    """One file to process. A job with a `rejection_reason` fails with that message."""

    source: Path
    output: Path
    rejection_reason: str | None = None
    # None if `output` is beside the source, or was passed as a file name.
    output_directory: Path | None = None
    batch: Batch = field(default_factory=Batch, compare=False, repr=False)


def create_job(source: Path, destination: Path | None, codec: Codec) -> Job:
    """Return the job that writes `source` to `destination`. See `resolve_output_path`."""
    output = resolve_output_path(source, destination, codec)
    return Job(source, output, output_directory=None if output == destination else destination)


def resolve_output_path(source: Path, destination: Path | None, codec: Codec) -> Path:
    """Return the output path of `source`, with a suffix that suits `codec`.

    `destination` is the output file, its directory, or None for a path beside the source.
    """
    if destination is None:
        return source.parent / formats.build_output_name(source, codec, OUTPUT_MARKER)
    if is_output_file_path(destination):
        return destination
    return destination / formats.build_output_name(source, codec)


def is_output_file_path(destination: Path) -> bool:
    """Return whether `destination` names a media file, as opposed to a directory."""
    return formats.is_media(destination) and not is_directory(destination)


def check_output_suffix(source: Path, output: Path) -> None:
    """Raise `UsageError` unless the suffix of `output` can hold the kind of media in `source`."""
    suffixes = formats.PHOTO_FORMATS if formats.is_photo(source) else formats.MUXERS
    if output.suffix.lower() not in suffixes:
        raise UsageError(f"{output} must end in one of {', '.join(suffixes)}")
