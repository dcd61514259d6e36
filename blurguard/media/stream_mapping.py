"""Chooses which non-video streams and tags reach the output, and copies them."""

import re
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import av
from av.audio.stream import AudioStream
from av.container import InputContainer, OutputContainer
from av.stream import Stream
from av.video.stream import VideoStream

from blurguard.errors import MediaError, describe_cause
from blurguard.media.container import (
    COVER_ART,
    get_codec_name,
    get_stream_type,
    iter_packets,
    measure_extent,
    open_container,
    select_video_stream,
    to_fraction,
)
from blurguard.media.muxing import can_mux_stream
from blurguard.media.subtitles import (
    TEXT_SUBTITLE_CODECS,
    Cue,
    is_caption_track,
    is_safe_title,
    parse_cue,
    sanitize_subtitle_header,
)
from blurguard.media.video import Video
from blurguard.utils.text import format_count

# FFmpeg reads an MP4 track's title as "name", but writes it from "title".
TITLE_TAGS = ("title", "name")
UNTITLED_MUXERS = ("mpegts", "flv")  # these have no field for a track's title
# The handler names that muxers and cameras write by default. Any other may be a track's title.
DEFAULT_HANDLER_NAME = re.compile(r"(?i)handle|core media|iso media|\b(aac|pcm)\b|^\W*$")
# Tags that describe only the encoding, so that their loss is not reported.
TECHNICAL_TAGS = re.compile(
    r"(?i)(major_brand|minor_version|compatible_brands|encoder|handler_name|vendor_id|language"
    r"|alpha_mode|duration|_?statistics.*|bps|number_of.*)(-\w+)?"
)
# Packets that a decoder needs before the first audible one, such as MP3's bit reservoir.
PREROLL_PACKETS = {"aac": 1, "mp3": 2, "opus": 4, "vorbis": 1, "ac3": 1, "eac3": 1}
MAX_AUDIO_JITTER_SECONDS = 0.2  # a larger jump in a transcoded stream's timestamps is a real gap

# Frame side data that can hold a location or the time of recording, with its description.
PRIVATE_SIDE_DATA = {
    "A53_CC": "closed captions inside the picture stream",
    "GOP_TIMECODE": "timecode inside the picture stream",
    "S12M_TIMECODE": "timecode inside the picture stream",
}
DATA_TRACKS_DESCRIPTION = "data tracks (GPS, motion or timecode)"
TELEMETRY_WARNING = "may hold a position or the time of recording"


@dataclass(frozen=True)
class StreamMapping:
    """Which of a source's non-video streams go to the output."""

    streams: list[Stream]
    transcoded_streams: list[AudioStream]  # those of `streams` that become FLAC
    dropped: list[str]  # user-facing descriptions of what is left out


def map_streams(video: Video, source: InputContainer, muxer: str) -> StreamMapping:
    """Return the streams of `source`, the open container of `video`, to write with `muxer`.

    Raises `MediaError` if there is audio but none of it can be written.
    """
    check_audio_writable(source, muxer)
    video_stream = select_video_stream(source)
    telemetry_indexes = _find_telemetry_subtitles(video) if source.streams.subtitles else set()
    transcoded_streams = _list_transcoded_streams(source, muxer)
    streams: list[Stream] = []
    dropped = []
    for stream in source.streams:
        if stream is video_stream:
            continue
        if stream not in transcoded_streams and (
            description := _describe_if_dropped(stream, muxer, stream.index in telemetry_indexes)
        ):
            dropped.append(description)
        else:
            streams.append(stream)
    if source.chapters() and len(source.streams.data) == 1 and "mp4" in source.format.name:
        # That data track holds the chapters, which are copied.
        dropped = [item for item in dropped if item != DATA_TRACKS_DESCRIPTION]
    tags = {*source.metadata, *video_stream.metadata}
    tags |= {tag for stream in streams for tag in stream.metadata if tag.lower() not in TITLE_TAGS}
    dropped += _list_dropped_metadata(video, tags)
    return StreamMapping(streams, transcoded_streams, list(dict.fromkeys(dropped)))


def check_audio_writable(source: InputContainer, muxer: str) -> None:
    """Raise `MediaError` if `source` has audio, but `muxer` can write none of it."""
    streams = source.streams.audio
    if not streams or any(can_mux_stream(muxer, stream) for stream in streams):
        return
    if not _list_transcoded_streams(source, muxer):
        codecs = ", ".join(map(get_codec_name, streams))
        is_decodable = any(stream.codec_context for stream in streams)
        advice = ": write an .mkv instead" if is_decodable else ""
        raise MediaError(f"its sound ({codecs}) cannot be copied into {muxer}{advice}")


def _list_transcoded_streams(source: InputContainer, muxer: str) -> list[AudioStream]:
    return [
        stream
        for stream in source.streams.audio
        if muxer == "matroska" and stream.codec_context and not can_mux_stream(muxer, stream)
    ]


def _list_dropped_metadata(video: Video, tags: set[str]) -> list[str]:
    dropped = []
    if private_tags := sorted({tag.lower() for tag in tags if not TECHNICAL_TAGS.fullmatch(tag)}):
        dropped.append(f"tags ({', '.join(tag.split('.', 3)[-1] for tag in private_tags)})")
    for name in sorted(PRIVATE_SIDE_DATA.keys() & video.frame_side_data.keys()):
        dropped.append(PRIVATE_SIDE_DATA[name])
    if video.is_cropped:
        dropped.append("picture that the file crops away")
    if video.has_dolby_vision:
        dropped.append("the Dolby Vision layer (the HDR picture stays)")
    return dropped


def _describe_if_dropped(stream: Stream, muxer: str, is_telemetry: bool) -> str | None:
    """Return a user-facing description of `stream` if it must be dropped, or else None."""
    codec = get_codec_name(stream)
    if isinstance(stream, VideoStream):
        return "cover art" if stream.disposition & COVER_ART else _describe_video_stream(stream)
    if stream.type == "attachment":
        return "attached files"
    if stream.type not in ("audio", "subtitle"):
        return DATA_TRACKS_DESCRIPTION
    if stream.type == "subtitle":
        if is_telemetry:
            return f"subtitles that {TELEMETRY_WARNING}"
        if codec not in TEXT_SUBTITLE_CODECS:  # camcorders write the date as bitmap subtitles
            return f"subtitles that we cannot read ({codec}), which {TELEMETRY_WARNING}"
    if not can_mux_stream(muxer, stream):
        name = "sound" if stream.type == "audio" else "subtitle"
        return f"a {name} track that cannot be carried ({codec})"
    return None


def _describe_video_stream(stream: VideoStream) -> str:
    context, extent = stream.codec_context, measure_extent(stream)
    size = f"{context.width}x{context.height}" if context else "unknown codec"
    length = f"{format_count(extent.frame_count, 'frame')}, {extent.duration_seconds:.1f} s"
    return f"a second picture stream (stream {stream.index}: {size}, {length})"


def _find_telemetry_subtitles(video: Video) -> set[int]:
    """Return the indexes of the text subtitle streams that hold sensor readings."""
    with open_container(video.path) as container:
        codecs = {stream.index: get_codec_name(stream) for stream in container.streams.subtitles}
        cues: dict[int, list[Cue]] = {
            index: [] for index, codec in codecs.items() if codec in TEXT_SUBTITLE_CODECS
        }
        for packet in iter_packets(container):
            if (index := packet.stream_index) in cues:
                cues[index].append(parse_cue(codecs[index], bytes(packet)))
    return {index for index in cues if not is_caption_track(cues[index])}


def _get_tag(tags: dict[str, str], name: str) -> str:
    """Return the value of the tag `name` in any letter case, or "" if `tags` lacks it."""
    text = next((text for key, text in tags.items() if key.lower() == name), "")
    # PyAV passes through bytes that are not UTF-8, which no container allows in a tag.
    return text.encode(errors="surrogateescape").decode(errors="replace")


class StreamCopier:
    """Adds the streams of `mapping` and the chapters of `source` to `output`, sanitized.

    `dropped` describes what was removed from them, and is complete once `iter_packets` ends.
    """

    def __init__(
        self, source: InputContainer, output: OutputContainer, mapping: StreamMapping
    ) -> None:
        self.dropped: list[str] = []
        self._source = source
        # These are keyed by the source's stream index.
        self._output_streams: dict[int, Stream] = {}
        self._transcoders: dict[int, _FlacTranscoder] = {}
        self._preroll_packets: dict[int, deque[av.Packet]] = {}
        self._last_dts: dict[int, int] = {}
        for stream in mapping.streams:
            self._add_stream(stream, output, stream in mapping.transcoded_streams)
        chapters = source.chapters()
        for chapter in chapters:
            chapter["metadata"] = self._filter_tags(
                {"title": _get_tag(chapter["metadata"], "title")}
            )
        output.set_chapters(chapters)

    def _report_dropped(self, description: str) -> None:
        if description not in self.dropped:
            self.dropped.append(description)

    def _add_stream(self, stream: Stream, output: OutputContainer, is_transcoded: bool) -> None:
        codec = get_codec_name(stream)
        output_stream: Stream
        if is_transcoded:
            assert isinstance(stream, AudioStream)
            self._transcoders[stream.index] = _FlacTranscoder(stream, output)
            output_stream = self._transcoders[stream.index].output_stream
        else:
            output_stream = output.add_stream_from_template(stream, opaque=True)
        output_stream.metadata.update(self._build_track_tags(stream, output.format.name))
        if stream.type == "subtitle" and stream.codec_context and output_stream.codec_context:
            header = stream.codec_context.extradata or b""
            sanitized_header = sanitize_subtitle_header(codec, header)
            output_stream.codec_context.extradata = sanitized_header or None
            if sanitized_header.split() != header.split():
                self._report_dropped("notes in a subtitle track's header")
        output_stream.disposition = stream.disposition
        self._output_streams[stream.index] = output_stream
        self._preroll_packets[stream.index] = deque(maxlen=PREROLL_PACKETS.get(codec, 0))

    def _build_track_tags(self, stream: Stream, muxer: str) -> dict[str, str]:
        """Return the language and the title of `stream`, as tags for `muxer`."""
        title = next(filter(None, (_get_tag(stream.metadata, name) for name in TITLE_TAGS)), "")
        tags = {"language": _get_tag(stream.metadata, "language"), "title": title}
        handler_name = _get_tag(stream.metadata, "handler_name")
        if not DEFAULT_HANDLER_NAME.search(handler_name):
            # A name that differs between tracks labels them. Any other may name the device.
            siblings = (other for other in self._source.streams if other.type == stream.type)
            names = {_get_tag(sibling.metadata, "handler_name") for sibling in siblings}
            if handler_name == title or len(names) > 1:
                tags |= {"title": title or handler_name, "handler_name": handler_name}
            else:
                self._report_dropped("a track's handler name, which may name the device")
        tags = self._filter_tags(tags)
        if "title" in tags and muxer in UNTITLED_MUXERS:
            self._report_dropped(f"track titles, which {muxer} cannot hold")
        return tags

    def _filter_tags(self, tags: dict[str, str]) -> dict[str, str]:
        """Return `tags` without empty values and telemetry."""
        if not all(map(is_safe_title, tags.values())):
            self._report_dropped(f"track or chapter titles that {TELEMETRY_WARNING}")
        return {name: text for name, text in tags.items() if text and is_safe_title(text)}

    def iter_packets(self, is_truncated: bool) -> Generator[av.Packet, None, None]:
        """Yield the packets of the added streams, ready to mux.

        If the source `is_truncated`, each stream's last packet may be incomplete, and is omitted.
        """
        packets = iter_packets(self._source) if self._output_streams else ()
        for packet in _omit_last_packets(packets) if is_truncated else packets:
            index = packet.stream_index
            if index not in self._output_streams:
                continue
            if get_stream_type(packet) == "subtitle":
                if not packet.is_discard:
                    yield from self._copy_subtitle_packet(packet)
            elif index in self._transcoders:
                yield from self._transcoders[index].transcode(packet)
            else:
                yield from self._copy_audio_packet(packet)
        for transcoder in self._transcoders.values():
            yield from transcoder.transcode(None)

    def _copy_subtitle_packet(self, packet: av.Packet) -> Iterator[av.Packet]:
        """Yield a new packet, without the side data that holds a cue's identifier or comment."""
        output_stream = self._output_streams[packet.stream_index]
        cue = parse_cue(get_codec_name(output_stream), bytes(packet))
        if not cue.is_safe:
            self._report_dropped(f"subtitle lines that {TELEMETRY_WARNING}")
        elif cue.payload:
            rebuilt = av.Packet(cue.payload)
            rebuilt.stream, rebuilt.time_base = output_stream, packet.time_base
            rebuilt.pts, rebuilt.dts = packet.pts, packet.dts
            rebuilt.duration, rebuilt.is_keyframe = packet.duration, True
            yield rebuilt

    def _copy_audio_packet(self, packet: av.Packet) -> Iterator[av.Packet]:
        """Yield `packet` unless an edit list hides it. The first is preceded by its preroll."""
        index = packet.stream_index
        preroll = self._preroll_packets[index]
        if packet.is_discard:
            has_started = index in self._last_dts
            if has_started or len(preroll) == preroll.maxlen:
                self._report_dropped("sound that an edit list hides")
            if not has_started:
                preroll.append(packet)
            return
        for output_packet in (*preroll, packet):
            if output_packet.dts is not None:
                # Concatenated recordings overlap by a packet or two, which muxers reject.
                if index in self._last_dts and output_packet.dts <= self._last_dts[index]:
                    output_packet.pts = output_packet.dts = self._last_dts[index] + 1
                self._last_dts[index] = output_packet.dts
            _restore_aac_duration(output_packet)
            output_packet.stream = self._output_streams[index]
            yield output_packet
        preroll.clear()


def _omit_last_packets(packets: Iterable[av.Packet]) -> Iterator[av.Packet]:
    """Yield `packets` without the last one of each stream."""
    held_packets: dict[int, av.Packet] = {}  # by stream index
    for packet in packets:
        if packet.stream_index in held_packets:
            yield held_packets[packet.stream_index]
        held_packets[packet.stream_index] = packet


def _restore_aac_duration(packet: av.Packet) -> None:
    """A fragmented MP4 may understate its last AAC packet, which the muxer would then trim."""
    stream = packet.stream
    if not isinstance(stream, AudioStream) or "mp4" not in stream.container.format.name:
        return
    decoder = stream.codec_context
    if (
        get_codec_name(stream) == "aac"
        and decoder.sample_rate
        and not packet.has_sidedata("skip_samples")
    ):
        full_duration = decoder.frame_size / decoder.sample_rate / to_fraction(packet.time_base)
        packet.duration = max(packet.duration or 0, round(full_duration))


class _FlacTranscoder:
    """Transcodes audio that no output container can hold, such as WMA, losslessly to FLAC."""

    def __init__(self, source_stream: AudioStream, output: OutputContainer) -> None:
        decoder = self._decoder = source_stream.codec_context
        self.output_stream = output.add_stream("flac", decoder.sample_rate, layout=decoder.layout)
        self.output_stream.codec_context.format = av.AudioFormat("s32")
        self._time_base = Fraction(1, decoder.sample_rate)
        self._next_pts: int | None = None

    def transcode(self, packet: av.Packet | None) -> Iterator[av.Packet]:
        """Yield the FLAC packets for `packet`. None flushes the stream."""
        try:
            for frame in self._decoder.decode(packet):
                # These streams have coarse timestamps, so samples are counted between gaps.
                source_pts = round((frame.time or 0) / self._time_base)
                if (
                    self._next_pts is None
                    or (source_pts - self._next_pts) * self._time_base > MAX_AUDIO_JITTER_SECONDS
                ):
                    self._next_pts = source_pts
                frame.pts, frame.time_base = self._next_pts, self._time_base
                self._next_pts += frame.samples
                yield from self.output_stream.encode(frame)
            if packet is None:
                yield from self.output_stream.encode(None)
        # PyAV's resampler raises ValueError if the sample format or rate changes.
        except (av.FFmpegError, ValueError) as error:
            cause = describe_cause(error)
            raise MediaError(f"is damaged: its sound does not decode ({cause})") from error
