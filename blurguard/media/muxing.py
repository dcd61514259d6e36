"""Opens an output container, and tests which streams a muxer accepts."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import OutputContainer
from av.stream import Stream

from blurguard.errors import MediaError, OutputError, describe_cause
from blurguard.media.container import get_codec_name, open_container
from blurguard.utils.filesystem import is_file

MPEGTS_AUDIO_CODECS = {
    *("aac", "aac_latm", "mp1", "mp2", "mp3", "opus", "s302m"),
    *("ac3", "ac4", "eac3", "dts", "truehd", "pcm_bluray"),
}


@contextmanager
def open_output(
    path: Path, muxer: str, options: dict[str, str], description: str
) -> Iterator[OutputContainer]:
    """Yield a container that writes `path` with `muxer` and its `options`.

    FFmpeg's errors, including those of the block, are raised as `OutputError` if the file system
    caused them, and otherwise as `MediaError`. `description` names the file in their messages.
    """
    try:
        with av.open(f"file:{path.absolute()}", "w", muxer, container_options=options) as output:
            yield output
    except av.FFmpegError as error:
        cause = describe_cause(error)
        if isinstance(error, OSError):
            raise OutputError(f"the {description} cannot be written: {cause}") from error
        raise MediaError(f"the {description} cannot be written as {muxer}: {cause}") from error


def can_mux_stream(muxer: str, stream: Stream) -> bool:
    """Return whether `muxer` accepts the audio or subtitle `stream`, by writing a header."""
    if stream.codec_context is None:
        return False
    if muxer == "mpegts" and get_codec_name(stream) not in MPEGTS_AUDIO_CODECS:
        return False  # this muxer accepts any codec, and writes it as unplayable private data
    try:
        with av.open(io.BytesIO(), "w", format=muxer) as container:
            container.add_stream_from_template(stream, opaque=True)
            container.start_encoding()
    except (ValueError, av.FFmpegError):  # PyAV raises ValueError for an unsupported codec
        return False
    return True


def can_mux_audio(muxer: str, path: Path) -> bool:
    """Return whether `muxer` accepts every decodable audio stream of the file at `path`.

    An unreadable file gives True: its error is reported when it is processed.
    """

    def accepts_audio(decode: bool) -> bool:
        with open_container(path, decode=decode) as container:
            streams = (stream for stream in container.streams.audio if stream.codec_context)
            return all(can_mux_stream(muxer, stream) for stream in streams)

    try:
        # A rejection may be due only to a parameter that the header lacks.
        return not is_file(path) or accepts_audio(decode=False) or accepts_audio(decode=True)
    except MediaError:
        return True
