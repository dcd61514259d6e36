"""A decoded video frame: a BGR image for detectors, and native planes for rendering."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from threading import local

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange, VideoReformatter

from blurguard.media.frame import FramePlanes, Orientation, downscale, flatten_alpha
from blurguard.utils.geometry import Array, Size


class ColorTransfer(IntEnum):
    """Transfer characteristics (ITU-T H.273)."""

    UNSPECIFIED = 2
    PQ = 16
    HLG = 18


class ColorMatrix(IntEnum):
    """Matrix coefficients (ITU-T H.273)."""

    UNSPECIFIED = 2
    BT601 = 6


TONE_MAP_MIDPOINT_NITS = 100  # maps to half of white
DISPLAY_GAMMA = 2.2
# One reformatter per thread and output format: they are slow to set up, and not thread-safe.
_reformatters = local()


def convert_pixel_format(frame: av.VideoFrame, pixel_format: str) -> av.VideoFrame:
    """Return `frame` in `pixel_format`. RGB converts to limited-range BT.601."""
    width, height = frame.width, frame.height
    reformatter = vars(_reformatters).setdefault(f"{pixel_format} {width}", VideoReformatter())
    if frame.format.is_rgb and pixel_format.startswith("yuv"):
        return reformatter.reformat(
            frame,
            width,
            height,
            pixel_format,
            dst_colorspace=ColorMatrix.BT601.value,
            dst_color_range=ColorRange.MPEG,
        )
    return reformatter.reformat(frame, width, height, pixel_format, interpolation="AREA", threads=1)


def choose_planar_format(decoded_format: av.VideoFormat) -> str:
    """Return the planar YUV pixel format nearest to `decoded_format`, usually that format."""
    name = decoded_format.name
    if name.startswith(("yuv4", "yuvj4", "yuva4")) and not name.endswith("be"):
        return name
    depth = "10le" if decoded_format.components[0].bits > 8 else ""
    alpha = "a" if any(component.is_alpha for component in decoded_format.components) else ""
    return f"yuv{alpha}{'444' if alpha or depth else '420'}p{depth}"


@cache
def _build_pq_tone_map() -> Array:
    """Return a (256,) uint8 lookup table from PQ (SMPTE ST 2084) code values to SDR."""
    root = np.linspace(0, 1, 256) ** (32 / 2523)
    ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
    nits = 1e4 * ratio ** (8192 / 1305)
    luminance = nits / (nits + TONE_MAP_MIDPOINT_NITS)
    return np.round(255 * luminance ** (1 / DISPLAY_GAMMA)).astype(np.uint8)


@dataclass
class DecodedFrame:
    """A `Frame` that wraps a PyAV frame."""

    pts: int
    av_frame: av.VideoFrame  # in a format from `choose_planar_format`
    orientation: Orientation

    @property
    def _bit_depth(self) -> int:
        return self.av_frame.format.components[0].bits

    def _get_plane(self, index: int) -> Array:
        plane = self.av_frame.planes[index]
        dtype = np.uint8 if self._bit_depth <= 8 else np.uint16
        padded_rows = np.frombuffer(memoryview(plane), dtype).reshape(plane.height, -1)
        return padded_rows[:, : plane.width]

    def to_bgr(self, size: Size) -> Array:
        # swscale is fastest at color conversion without scaling, and OpenCV at scaling.
        image = convert_pixel_format(self.av_frame, "bgr24").to_ndarray()
        if self.av_frame.interlaced_frame:
            image = image[::2]  # one field, because detectors miss combed faces
        image = downscale(image, self.orientation.rotate_size(size))
        if self.av_frame.color_trc == ColorTransfer.PQ:  # HLG is backward compatible with SDR
            image = cv2.LUT(image, _build_pq_tone_map())
        image, alpha = self.orientation.copy_upright(image), self.get_alpha()
        return image if alpha is None else flatten_alpha(image, alpha, (1 << self._bit_depth) - 1)

    def get_alpha(self) -> Array | None:
        """Return an upright (H, W) view of any alpha, writable after `get_writable_planes`."""
        has_alpha = self.av_frame.format.name.startswith("yuva")
        return self.orientation.get_upright_view(self._get_plane(3)) if has_alpha else None

    def to_thumbnail(self, size: Size) -> Array:
        luma = downscale(self._get_plane(0), (2 * size[0], 2 * size[1]))
        return downscale(luma, size) >> (self._bit_depth - 8)

    def get_writable_planes(self) -> FramePlanes:
        self.av_frame.make_writable()  # copies a frame that the decoder still references
        bit_depth = self._bit_depth
        scale, max_value = 1 << (bit_depth - 8), (1 << bit_depth) - 1
        is_full_range = self.av_frame.color_range == ColorRange.JPEG
        black, white = (0, max_value) if is_full_range else (16 * scale, 235 * scale)
        neutral_chroma = (128 * scale, 128 * scale)
        planes = [self.orientation.get_upright_view(self._get_plane(index)) for index in range(3)]
        return FramePlanes(planes, (black, *neutral_chroma), (white, *neutral_chroma), max_value)
