"""Classifies files by suffix or content, and chooses the container of their output."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from blurguard.settings import Codec

if TYPE_CHECKING:
    from blurguard.media.container import ProbeResult

logger = logging.getLogger(__name__)

MUXERS = {  # FFmpeg's muxer for each output suffix
    ".mp4": "mp4",
    ".m4v": "mp4",
    ".lrv": "mp4",
    ".3gp": "mp4",
    ".mov": "mov",
    ".qt": "mov",
    ".mkv": "matroska",
    ".webm": "webm",
    ".mts": "mpegts",
    ".m2ts": "mpegts",
    ".ts": "mpegts",
    ".avi": "avi",
    ".flv": "flv",
}
MP4_MUXERS = ("mp4", "mov")
MATROSKA_MUXERS = ("matroska", "webm")
# The output suffix for readable containers that cannot hold the output codecs.
REPLACEMENT_SUFFIXES = {".mxf": ".mov", ".dv": ".mov"} | dict.fromkeys(
    (".mpg", ".mpeg", ".vob", ".mod", ".wmv", ".asf", ".ogv"), ".mkv"
)
MUXER_CODECS = {
    "mp4": {"h264", "hevc", "vp9"},
    "mov": {"h264", "hevc", "prores"},
    "matroska": {"h264", "hevc", "vp9", "prores"},
    "webm": {"vp9"},
    "mpegts": {"h264", "hevc"},
    "avi": {"h264"},
    "flv": {"h264"},
}
PHOTO_FORMATS = {
    ".jpg": "JPEG",
    ".jpeg": "JPEG",
    ".jpe": "JPEG",
    ".jfif": "JPEG",
    ".png": "PNG",
    ".webp": "WEBP",
    ".heic": "HEIF",
    ".heif": "HEIF",
    ".hif": "HEIF",
}
# These may show faces, so they are reported as failures instead of being skipped.
UNSUPPORTED_SUFFIXES = {
    *(".gif", ".bmp", ".tif", ".tiff", ".avif", ".jxl", ".jp2", ".psd", ".exr", ".tga", ".apng"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw", ".gpr"),
    *(".braw", ".r3d", ".crm", ".insv", ".insp", ".360", ".mpo", ".thm", ".ppm", ".pgm"),
    *(".h264", ".264", ".h265", ".hevc", ".m2v", ".mjpeg", ".y4m", ".rm", ".rmvb", ".3g2", ".f4v"),
}


def is_photo(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported photo format."""
    return path.suffix.lower() in PHOTO_FORMATS


def is_video(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported video container."""
    return path.suffix.lower() in MUXERS or path.suffix.lower() in REPLACEMENT_SUFFIXES


def is_media(path: Path) -> bool:
    """Return whether `path` has a photo or video suffix, supported or not."""
    return is_photo(path) or is_video(path) or path.suffix.lower() in UNSUPPORTED_SUFFIXES


def has_visual_content(path: Path) -> bool:
    """Return whether `path` is a photo or video, by its suffix or else by its content."""
    return is_media(path) or _probe_file(path) is not None


def choose_video_suffix(source: Path) -> str | None:
    """Return the preferred suffix for the output of `source`, or None if it is no video."""
    if is_video(source):
        return REPLACEMENT_SUFFIXES.get(source.suffix.lower(), source.suffix)
    probe = None if is_media(source) else _probe_file(source)
    return probe.output_suffix if probe else None


def build_output_name(source: Path, codec: Codec, stem_suffix: str = "") -> str:
    """Return the file name of `source` with `stem_suffix` appended to its stem.

    The file suffix changes if its container cannot hold the output `codec` or the source's audio.
    """
    if suffix := choose_video_suffix(source):
        suffix = _choose_compatible_suffix(source, suffix, codec)
    # An unknown suffix stays in the stem: it may be all that tells clip.LRF from clip.MP4.
    stem = source.name if suffix and not is_video(source) else source.stem
    return f"{stem}{stem_suffix}{suffix or source.suffix}"


def _choose_compatible_suffix(source: Path, preferred_suffix: str, codec: Codec) -> str:
    """Return the first suffix whose container holds `codec` and the audio of `source`."""
    from blurguard.media.muxing import can_mux_audio  # loads PyAV

    for suffix in _iter_candidate_suffixes(source, preferred_suffix, codec):
        muxer = MUXERS[suffix.lower()]
        if codec != "auto" and codec not in MUXER_CODECS[muxer]:
            continue
        if muxer == "matroska" or can_mux_audio(muxer, source):
            return suffix
        logger.info("%s: not written as %s, which cannot hold its audio", source, suffix)
    return ".mkv"  # it holds every output codec, and any audio as FLAC


def _iter_candidate_suffixes(source: Path, preferred_suffix: str, codec: Codec) -> Iterator[str]:
    yield preferred_suffix
    muxer = MUXERS[preferred_suffix.lower()]
    # Browsers name a recording .webm whatever its container is.
    probe = _probe_file(source) if muxer == "webm" and codec != "prores" else None
    if probe and probe.output_suffix:
        yield probe.output_suffix
    if muxer == "mp4" or codec == "prores":
        yield ".mov"  # unlike Matroska, it holds MP4's subtitles, and editors read it


def _probe_file(path: Path) -> "ProbeResult | None":
    from blurguard.media.container import probe_file  # loads PyAV

    return probe_file(path)
