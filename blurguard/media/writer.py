"""Writes a video through an ordered list of attempts, and validates the result.

Three optimizations can fail part-way through a write: segmented encoding, the fast preset and
stream copy. `list_write_attempts` orders their combinations, and `list_fallback_attempts` says
which remain after each kind of failure.
"""

import heapq
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer, OutputContainer

from blurguard.errors import MediaError, describe_cause
from blurguard.media.avi_timing import (
    check_avi_audio_sync,
    choose_avi_time_base,
    shift_streams_to_zero,
)
from blurguard.media.container import (
    get_codec_name,
    get_stream_type,
    open_container,
    select_video_stream,
)
from blurguard.media.encoder import (
    EncoderConfig,
    Packets,
    SizeBudget,
    SizeBudgetConfig,
    SizeBudgetExceeded,
)
from blurguard.media.encoder_selection import (
    EncodeOptions,
    RateControlConfig,
    choose_encoder,
    choose_fast_preset,
)
from blurguard.media.formats import MP4_MUXERS
from blurguard.media.frame import Renderer
from blurguard.media.muxing import can_mux_audio, open_output
from blurguard.media.segments import SegmentEncoder
from blurguard.media.splice import RangePredicate, Splice, SpliceConfig, plan_splice
from blurguard.media.stream_mapping import (
    StreamCopier,
    StreamMapping,
    check_audio_writable,
    map_streams,
)
from blurguard.media.validation import (
    StreamSummary,
    ValidationConfig,
    check_h264_conformance,
    check_joins,
    check_output,
    convert_to_seconds,
)
from blurguard.media.video import Video
from blurguard.media.video_stream import (
    add_encoded_stream,
    add_spliced_stream,
    list_dropped_track_metadata,
    patch_track_header,
)
from blurguard.progress import FractionCallback, make_monotonic_reporter
from blurguard.runtime.tuning import release_freed_memory
from blurguard.utils.text import format_count

logger = logging.getLogger(__name__)

MAX_MOVIE_TIMESCALE = 90000  # units per second, if no audio sample rate sets it
BLU_RAY_AUDIO_CODECS = {"ac3", "eac3", "dts", "truehd", "pcm_bluray"}

# Takes a progress callback. The context manager yields None if segments are not possible.
SegmentEncoderFactory = Callable[[FractionCallback], AbstractContextManager[SegmentEncoder | None]]


@dataclass(frozen=True)
class WriteConfig:
    """The tunables of each part of `write_video`."""

    rate_control: RateControlConfig = field(default_factory=RateControlConfig)
    size_budget: SizeBudgetConfig = field(default_factory=SizeBudgetConfig)
    splice: SpliceConfig = field(default_factory=SpliceConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)


DEFAULT_WRITE_CONFIG = WriteConfig()


@dataclass(frozen=True)
class VideoJob:
    """The video to write, and how to modify its frames."""

    video: Video
    frame_count: int  # as in the plan
    renderer: Renderer
    is_modified: RangePredicate
    on_fraction: FractionCallback
    open_segment_encoder: SegmentEncoderFactory | None = None


@dataclass(frozen=True)
class WriteResult:
    """What the user is told about a written video."""

    dropped: list[str]  # descriptions of the source's content that the output lacks
    copied_frames: int = 0
    notices: list[str] = field(default_factory=list)


class WriteAttempt(NamedTuple):
    """The optimizations that one attempt uses."""

    segmented: bool
    fast_preset: bool
    stream_copy: bool

    def __str__(self) -> str:
        return ", ".join(
            (
                "segmented" if self.segmented else "single pass",
                "fast preset" if self.fast_preset else "default preset",
                "stream copy" if self.stream_copy else "full encode",
            )
        )


def list_write_attempts(
    *, segmented: bool, fast_preset: bool, stream_copy: bool
) -> list[WriteAttempt]:
    """Return every combination of the enabled optimizations, in order. The last uses none."""
    choices = (
        (True, False) if enabled else (False,) for enabled in (segmented, fast_preset, stream_copy)
    )
    return [WriteAttempt(*flags) for flags in product(*choices)]


def list_fallback_attempts(
    failed: WriteAttempt, error: Exception, later_attempts: Sequence[WriteAttempt]
) -> list[WriteAttempt]:
    """Return those `later_attempts` that may succeed after `failed` raised `error`."""
    if isinstance(error, SizeBudgetExceeded):
        return [
            attempt
            for attempt in later_attempts
            if not (attempt.fast_preset and attempt.segmented == failed.segmented)
        ]
    if failed.stream_copy:  # whatever cannot be copied, or fails validation, is encoded
        return list(later_attempts)
    if failed.segmented:  # segments may not decode independently, or may not join
        return [attempt for attempt in later_attempts if not attempt.segmented]
    return []


def check_video_writable(video: Video, muxer: str, options: EncodeOptions) -> None:
    """Raise a `BlurGuardError` if `video` cannot be written with `muxer` and `options`.

    Nothing is written, so call it before the analysis.
    """
    choose_encoder(video, muxer, options)
    if not can_mux_audio(muxer, video.path):
        with open_container(video.path) as source:
            check_audio_writable(source, muxer)
    if muxer == "avi":
        choose_avi_time_base(video)
        check_avi_audio_sync(video)


def write_video(
    job: VideoJob,
    path: Path,
    muxer: str,
    options: EncodeOptions,
    config: WriteConfig = DEFAULT_WRITE_CONFIG,
) -> WriteResult:
    """Write `job` to `path` with FFmpeg's `muxer` and the user's `options`, and return a report.

    Raises `MediaError` if no attempt gives a valid file, and `OutputError` if `path` cannot be
    written.
    """
    video = job.video
    video.check_integrity()
    default_encoder = choose_encoder(video, muxer, options, config.rate_control)
    fast_encoder = choose_fast_preset(
        default_encoder, video, job.frame_count, options, config.rate_control
    )
    budget = None
    if fast_encoder:
        budget = SizeBudget.from_video(video, job.frame_count, config.size_budget)
    with ExitStack() as segment_scope:
        # Workers and the muxer both report the progress of a segmented attempt.
        segmented_job = replace(job, on_fraction=make_monotonic_reporter(job.on_fraction))
        segment_encoder = _open_segment_encoder(segmented_job, segment_scope)
        attempts = list_write_attempts(
            segmented=segment_encoder is not None,
            fast_preset=fast_encoder is not None,
            stream_copy=_is_stream_copy_allowed(video, options),
        )
        while True:
            attempt, *attempts = attempts
            if not attempt.segmented:
                segment_scope.close()  # deletes the files of failed segmented attempts
            writer = _AttemptWriter(
                segmented_job if attempt.segmented else job,
                path,
                muxer,
                fast_encoder if fast_encoder and attempt.fast_preset else default_encoder,
                budget if attempt.fast_preset else None,
                segment_encoder if attempt.segmented else None,
                config,
            )
            try:
                return writer.run(attempt)
            except (SizeBudgetExceeded, MediaError) as error:
                attempts = list_fallback_attempts(attempt, error, attempts)
                if not attempts:
                    raise
                logger.info("%s: falling back from %s: %s", video.path, attempt, str(error))
            release_freed_memory()


def _is_stream_copy_allowed(video: Video, options: EncodeOptions) -> bool:
    if options.reencode or options.codec not in ("auto", video.codec) or options.quality == "small":
        logger.info("%s: stream copy is ruled out by %s", video.path, options)
        return False
    return True


def _open_segment_encoder(job: VideoJob, scope: ExitStack) -> SegmentEncoder | None:
    if job.open_segment_encoder is None:
        return None
    try:
        return scope.enter_context(job.open_segment_encoder(job.on_fraction))
    except MediaError as error:
        logger.info("%s: cannot be split into segments: %s", job.video.path, str(error))
        return None


@dataclass(frozen=True)
class _AttemptWriter:
    """Runs one attempt: plans it, muxes the file and validates it."""

    job: VideoJob
    path: Path
    muxer: str
    encoder_config: EncoderConfig
    size_budget: SizeBudget | None
    segment_encoder: SegmentEncoder | None
    config: WriteConfig

    def run(self, attempt: WriteAttempt) -> WriteResult:
        job, splice = self.job, None
        if attempt.stream_copy:
            splice = plan_splice(
                job.video,
                job.frame_count,
                self.muxer,
                self.encoder_config,
                job.is_modified,
                self.config.splice,
            )
        copied_count = splice.copied_frame_count if splice else 0
        logger.info(
            "%s: write attempt: %s (%d frames copied, %d encoded with %s)",
            job.video.path,
            attempt,
            copied_count,
            job.frame_count - copied_count,
            self.encoder_config.encoder_name,
        )
        result, summary = self._mux_file(splice)
        try:
            check_output(self.path, summary, job.frame_count, self.config.validation)
            if splice and not splice.is_full_copy:
                if job.video.codec == "h264":
                    check_h264_conformance(self.path)
                check_joins(self.path, self.config.validation)
        except av.FFmpegError as error:
            raise MediaError(f"its output cannot be read: {describe_cause(error)}") from error
        return result

    def _mux_file(self, splice: Splice | None) -> tuple[WriteResult, StreamSummary]:
        video, renderer, muxer = self.job.video, self.job.renderer, self.muxer
        segment_encoder = self.segment_encoder and replace(
            self.segment_encoder, size_budget=self.size_budget
        )
        with (
            open_container(video.path) as source,
            patch_track_header(self.path, muxer, video, splice is not None) as reservation,
            open_output(
                self.path,
                muxer,
                _build_muxer_options(muxer, video, source) | reservation.muxer_options,
                "output",
            ) as output,
        ):
            mapping = map_streams(video, source, muxer)
            dropped = [*mapping.dropped]
            dropped += list_dropped_track_metadata(video, muxer, splice is not None)
            source_stream = select_video_stream(source)
            if splice:
                output_format = video.codec, video.pixel_format
                video_packets = add_spliced_stream(
                    video, source_stream, output, splice, renderer, segment_encoder
                )
            else:
                encoder = self.encoder_config
                output_format = encoder.codec, encoder.pixel_format
                video_packets = add_encoded_stream(
                    video, output, encoder, renderer, segment_encoder
                )
                if video.has_alpha and not encoder.pixel_format.startswith("yuva"):
                    dropped.append(f"transparency, which {encoder.codec} cannot hold")
            if any(entry.is_discard for entry in source_stream.index_entries):
                dropped.append("picture that an edit list hides")
            output.streams[0].metadata.update(reservation.stream_tags)
            copier = StreamCopier(source, output, mapping)
            other_packets = copier.iter_packets(video.check_integrity().is_truncated)
            if muxer == "avi":
                check_avi_audio_sync(video)
                output.streams[0].time_base = choose_avi_time_base(video)
                video_packets = shift_streams_to_zero(video_packets)
                other_packets = shift_streams_to_zero(other_packets)
            summary = self._mux_packets(output, video_packets, other_packets)
            notices = _list_notices(video, *output_format, mapping)
        result = WriteResult(
            dropped=list(dict.fromkeys(dropped + copier.dropped)),
            copied_frames=splice.copied_frame_count if splice else 0,
            notices=notices,
        )
        return result, summary

    def _mux_packets(
        self, output: OutputContainer, video_packets: Packets, other_packets: Packets
    ) -> StreamSummary:
        summary, video_bytes = StreamSummary([stream.type for stream in output.streams]), 0
        output.start_encoding()
        with closing(video_packets), closing(other_packets):
            for packet in heapq.merge(video_packets, other_packets, key=_get_dts_seconds):
                if packet.stream_index == 0:
                    video_bytes += packet.size
                    if self.size_budget:
                        self.size_budget.check(video_bytes, len(summary.frame_seconds))
                    summary.add_video_packet(packet)
                    self.job.on_fraction(len(summary.frame_seconds) / self.job.frame_count)
                elif get_stream_type(packet) == "audio":
                    summary.add_audio_packet(packet)
                output.mux(packet)
        return summary


def _get_dts_seconds(packet: av.Packet) -> float:
    return convert_to_seconds(packet.dts, packet)


def _list_notices(
    video: Video, output_codec: str, output_pixel_format: str, mapping: StreamMapping
) -> list[str]:
    notices = []
    if output_codec in ("h264", "hevc", "vp9"):
        if "420" not in output_pixel_format:
            notices.append("its colour is finer than 4:2:0, so phones and browsers may not play it")
        elif "420" not in video.pixel_format:
            notices.append(
                "colour is written as 4:2:0, which phones play; --quality master keeps it finer"
            )
    integrity = video.check_integrity()
    if integrity.leading_frame_count:
        frames = format_count(integrity.leading_frame_count, "opening frame")
        notices.append(f"left out {frames} that cannot be decoded")
    if integrity.is_truncated:
        notices.append(
            "the source is cut short: it ends inside a packet or frame, so the rest of the "
            "recording is missing"
        )
    if mapping.transcoded_streams:
        notices.append("its sound cannot be copied, so it is written as lossless FLAC")
    if any(stream.type == "subtitle" for stream in mapping.streams):
        notices.append("its subtitles were kept: check that they name no address or person")
    return notices


def _build_muxer_options(muxer: str, video: Video, source: InputContainer) -> dict[str, str]:
    options = {"fflags": "+bitexact"}  # omits the date and the library's name
    audio_streams = source.streams.audio
    if muxer in MP4_MUXERS:
        # Edit lists use the movie timescale, so it must resolve single audio samples.
        contexts = (stream.codec_context for stream in audio_streams)
        sample_rate = next((context.sample_rate for context in contexts if context), 0)
        timescale = sample_rate or min(video.time_base.denominator, MAX_MOVIE_TIMESCALE)
        options |= {"movflags": "+faststart", "movie_timescale": str(timescale)}
    elif muxer == "mpegts":
        is_blu_ray = video.path.suffix.lower() in (".mts", ".m2ts") and all(
            get_codec_name(stream) in BLU_RAY_AUDIO_CODECS for stream in audio_streams
        )
        options["mpegts_m2ts_mode"] = str(int(is_blu_ray))
    return options
