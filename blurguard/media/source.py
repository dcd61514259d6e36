"""Opens and hashes a source file, after checking that it is supported."""

import stat
from pathlib import Path
from typing import TYPE_CHECKING

from blurguard.errors import MediaError, describe_cause
from blurguard.media import formats
from blurguard.runtime.tuning import raise_mmap_threshold
from blurguard.utils.filesystem import hash_file

if TYPE_CHECKING:
    from blurguard.media.photo import Photo
    from blurguard.media.video import Video


def open_media(path: Path) -> "Video | Photo":
    """Return the video or photo at `path`. Raises `MediaError` if it is unsupported or damaged."""
    _validate_source_path(path)
    raise_mmap_threshold()
    # Imported here so that a run loads only one of Pillow and PyAV.
    if formats.is_photo(path):
        from blurguard.media.photo import Photo

        return Photo(path)
    from blurguard.media.video import Video

    return Video(path)


def hash_source(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, which identifies a source wherever it moves."""
    _validate_source_path(path)
    try:
        return hash_file(path)
    except OSError as error:
        raise MediaError(f"cannot be read: {describe_cause(error)}") from error


def _validate_source_path(path: Path) -> None:
    try:
        status = path.stat()
    except FileNotFoundError as error:
        raise MediaError("does not exist") from error
    except OSError as error:
        raise MediaError(f"cannot be read: {describe_cause(error)}") from error
    if not stat.S_ISREG(status.st_mode):
        raise MediaError("is not a regular file")
    if path.suffix.lower() in formats.UNSUPPORTED_SUFFIXES:
        raise MediaError(f"is a {path.suffix} file, which is not supported: convert it first")
    if not formats.is_media(path) and not formats.choose_video_suffix(path):
        if formats.has_visual_content(path):
            raise MediaError("holds pictures in an unsupported form: rename or convert it")
        raise MediaError("is not named as a video or photo (such as .mp4, .mov or .jpg)")
    if status.st_size == 0:
        raise MediaError("is empty")
