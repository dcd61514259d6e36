"""Builders of test media and plans, and readers and metrics for outputs."""

import shutil
import subprocess
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from blurguard.media.frame import ArrayFrame
from blurguard.media.source import hash_source, open_media
from blurguard.plan.plan import Plan
from blurguard.plan.schema import SourceInfo
from blurguard.utils.geometry import make_boxes

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
SAMPLE = ROOT / "samples" / "launch-pad.mp4"
# Face boxes (x1, y1, x2, y2) in the first frame of the `short_clip` fixture.
SUBJECT_BOX = (195, 80, 268, 172)
PASSER_BY_BOXES = [(20, 202, 52, 238), (385, 220, 412, 248), (527, 231, 548, 254)]


def run_ffmpeg(*arguments):
    """Run ffmpeg, and return the last argument, which is the output path."""
    import imageio_ffmpeg

    program = shutil.which("ffmpeg") or imageio_ffmpeg.get_ffmpeg_exe()
    subprocess.run([program, "-v", "error", "-y", *map(str, arguments)], check=True)
    return arguments[-1]


def write_test_pattern(path, *options, seconds=2, size="320x180", audio=True):
    """Write a moving test pattern with no faces, encoded with ffmpeg `options`; return `path`."""
    inputs = ["-f", "lavfi", "-i", f"testsrc2=size={size}:rate=25:duration={seconds}"]
    inputs += ["-f", "lavfi", "-i", f"sine=duration={seconds}"] * audio
    return run_ffmpeg(*inputs, "-pix_fmt", "yuv420p", *options, path)


def write_rotated_copy(source, path, degrees, mirrored=False):
    """Stream-copy `source` to `path` with a display matrix of `degrees`; return `path`."""
    with av.open(str(source)) as original, av.open(str(path), "w") as copy:
        stream = copy.add_stream_from_template(original.streams.video[0], opaque=True)
        stream.set_display_rotation(degrees, hflip=mirrored)
        for packet in original.demux(video=0):
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    return path


def build_empty_plan(path):
    media = open_media(path)
    frame_pts = [frame.pts for frame in media.iter_frames()]
    source = SourceInfo(
        path=str(path),
        sha256=hash_source(path),
        width=media.size[0],
        height=media.size[1],
        frames=len(frame_pts),
        time_base=media.time_base.as_integer_ratio(),
        start=frame_pts[0],
        end=frame_pts[-1],
    )
    return Plan(source=source, people=[])


def build_region_plan(path, start=0, end=None, box=(40, 40, 120, 100)):
    plan = build_empty_plan(path)
    plan.add_region(box, start, end, style="solid")
    return plan


def read_frames(path):
    """Return every frame as an upright (H, W, 3) BGR array."""
    media = open_media(Path(path))
    return [frame.to_bgr(media.size) for frame in media.iter_frames()]


def read_raw_frames(path):
    """Return every frame's bytes in its own pixel format, for exact comparison."""
    with av.open(str(path)) as container:
        return [frame.to_ndarray().tobytes() for frame in container.decode(video=0)]


def read_timestamps(path):
    """Return each frame's presentation time, in seconds from the first frame."""
    with av.open(str(path)) as container:
        if container.format.name == "avi":  # it stores only dts, and FFmpeg guesses pts
            packets = (packet for packet in container.demux(video=0) if packet.size)
            seconds = np.array([float(packet.dts * packet.time_base) for packet in packets])
        else:
            seconds = np.array([frame.time for frame in container.decode(video=0)])
    return seconds - seconds[0]


def read_stream_types(path):
    with av.open(str(path)) as container:
        return [stream.type for stream in container.streams]


def read_audio(path, index=0):
    with av.open(str(path)) as container:
        return np.hstack([frame.to_ndarray() for frame in container.decode(audio=index)])


def measure_detail_retention(before, after, box):
    """Return the fraction of the detail in `box` of image `before` that survives in `after`.

    It is about 1 for an untouched face, and about 0 for a hidden one.
    """
    x1, y1, x2, y2 = (int(edge) for edge in box)

    def filter_band_pass(image):
        face = cv2.resize(
            np.float32(image[y1:y2, x1:x2]).mean(axis=2), (32, 32), interpolation=cv2.INTER_AREA
        )
        detail = cv2.GaussianBlur(face, (0, 0), 0.8) - cv2.GaussianBlur(face, (0, 0), 2)
        return detail[5:-5, 5:-5].ravel()

    source_detail, output_detail = filter_band_pass(before), filter_band_pass(after)
    return float(source_detail @ output_detail / (source_detail @ source_detail))


def assert_only_subject_visible(before, after):
    assert measure_detail_retention(before, after, SUBJECT_BOX) > 0.85
    assert max(measure_detail_retention(before, after, box) for box in PASSER_BY_BOXES) < 0.2


def compute_psnr(a, b):
    return 10 * np.log10(255**2 / max(np.mean((np.float64(a) - b) ** 2), 1e-9))


def generate_background(seed, size=(640, 360)):
    """Return an (H, W, 3) RGB noise texture with no faces."""
    random = np.random.default_rng(seed)
    layers = (random.uniform(0, 85, (size[1] // step, size[0] // step, 3)) for step in (40, 12, 4))
    return np.uint8(
        sum(cv2.resize(layer, size, interpolation=cv2.INTER_LINEAR) for layer in layers)
    )


class ArraySource:
    """A `MediaSource` of RGB arrays, in which a frame's pts is its index."""

    pixel_aspect = 1.0

    def __init__(self, arrays, rate=30):
        self.arrays, self.size = arrays, arrays[0].shape[1::-1]
        self.time_base, self.duration_seconds = Fraction(1, rate), len(arrays) / rate

    def iter_frames(self, seek_pts=None):
        yield from (ArrayFrame(index, array.copy()) for index, array in enumerate(self.arrays))


def build_array_plan(media):
    last = len(media.arrays) - 1
    size = {"width": media.size[0], "height": media.size[1]}
    return Plan(
        source=SourceInfo(
            path="", sha256="", frames=last + 1, time_base=(1, 30), start=0, end=last, **size
        ),
        people=[],
    )


def generate_random_track(random, count):
    """Return (count,) rising pts and (count, 4) boxes of a random walk."""
    pts = np.cumsum(random.integers(1, 900, count))
    centers = np.cumsum(random.normal(0, 6, (count, 2)), axis=0)
    return pts, make_boxes(centers, random.uniform(40, 44, (count, 2)))
