"""Maps a video's timestamps to AVI, which stores none.

Every AVI stream starts at time zero. Audio then plays without gaps, and video advances by one
chunk per unit of the time base, with empty chunks where a frame lasts longer.
"""

from contextlib import closing
from fractions import Fraction

import numpy as np

from blurguard.errors import MediaError
from blurguard.media.container import (
    get_stream_type,
    iter_packets,
    open_container,
    open_video_stream,
    to_fraction,
)
from blurguard.media.encoder import Packets
from blurguard.media.video import Video

FINEST_TIME_BASE = Fraction(1, 1000)  # FFmpeg's muxer replaces a finer one by 1/600
MAX_EMPTY_CHUNKS = 60000  # in a row; the muxer's limit
MAX_ROUNDING_SECONDS = 0.0009  # of a frame's time; Matroska has already rounded to milliseconds
# How far audio may move against the video: about what viewers start to notice.
MAX_AUDIO_LEAD_SECONDS = 0.045
MAX_AUDIO_LAG_SECONDS = 0.125
MIN_GAP_SECONDS = 0.02  # between audio packets; less is the rounding of their timestamps


def choose_avi_time_base(video: Video) -> Fraction:
    """Return the time base in which AVI keeps the frame times of `video`, or raise `MediaError`."""
    if video.container_format == "avi":
        return video.time_base
    with open_video_stream(video.path) as stream:
        packets = (packet for packet in video.iter_packets(stream) if not packet.is_discard)
        frame_pts = np.sort([packet.pts for packet in packets if packet.pts is not None])
    seconds = (frame_pts - frame_pts[:1]) * float(video.time_base)
    for time_base in (1 / video.frame_rate, FINEST_TIME_BASE):
        chunk_indexes = np.round(seconds / float(time_base))
        errors, steps = seconds - chunk_indexes * float(time_base), np.diff(chunk_indexes)
        if np.all(abs(errors) <= MAX_ROUNDING_SECONDS) and np.all(
            (steps > 0) & (steps <= MAX_EMPTY_CHUNKS)
        ):
            return time_base
    raise MediaError(
        "its variable frame rate cannot be written as AVI, which stores no timestamps: "
        "write an .mp4 or .mkv instead"
    )


def check_avi_audio_sync(video: Video) -> None:
    """Raise `MediaError` if the audio of `video` would play out of sync in AVI."""
    if video.container_format == "avi":
        return
    video_start_seconds = float((video.first_frame.pts or 0) * video.time_base)
    end_seconds: dict[int, float] = {}  # by stream index, as are the next
    lead_seconds: dict[int, float] = {}
    with open_container(video.path) as container:
        for packet in iter_packets(container):
            if get_stream_type(packet) != "audio" or packet.is_discard or packet.pts is None:
                continue
            index, time_base = packet.stream_index, float(to_fraction(packet.time_base))
            seconds = packet.pts * time_base
            gap_seconds = seconds - end_seconds.get(index, video_start_seconds)
            if index not in end_seconds or gap_seconds > MIN_GAP_SECONDS:
                lead_seconds[index] = lead_seconds.get(index, 0) + gap_seconds
            end_seconds[index] = seconds + (packet.duration or 0) * time_base
            if not -MAX_AUDIO_LAG_SECONDS <= lead_seconds[index] <= MAX_AUDIO_LEAD_SECONDS:
                raise MediaError(
                    f"its audio would be {abs(lead_seconds[index]):.2f} s out of sync in AVI, "
                    "which stores no timestamps: write an .mp4 or .mkv instead"
                )


def shift_streams_to_zero(packets: Packets) -> Packets:
    """Yield `packets`, with the timestamps of each stream shifted to start at zero."""
    offsets: dict[int, int] = {}  # by stream index
    with closing(packets):
        for packet in packets:
            if packet.dts is not None:
                offset = offsets.setdefault(packet.stream_index, packet.dts)
                packet.dts -= offset
                packet.pts = None if packet.pts is None else packet.pts - offset
            yield packet
