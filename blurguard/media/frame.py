"""The frame and source interfaces shared by videos, photos and in-memory arrays."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from blurguard.utils.geometry import Array, Size, get_image_size

BACKDROP_WEIGHT = 0.5  # in a fully transparent pixel of the detectors' input
MIN_SEEK_GAP_SECONDS = 8  # shorter gaps between requested frames are decoded through


class TimeRange(NamedTuple):
    """An inclusive range of timestamps."""

    first_pts: int
    last_pts: int


@dataclass(frozen=True)
class Orientation:
    """The transform from stored to upright pixels: a transpose, then flips."""

    transposed: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def get_upright_view(self, stored: Array) -> Array:
        """Return the (H, W, ...) image `stored` upright, as a view that shares its memory."""
        image = stored.swapaxes(0, 1) if self.transposed else stored
        return image[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]

    def copy_upright(self, stored: Array) -> Array:
        """Return the (H, W, ...) image `stored` upright and contiguous, copying only if needed."""
        # OpenCV does this many times faster than numpy.
        image = cv2.transpose(stored) if self.transposed else stored
        if self.flip_x or self.flip_y:
            return cv2.flip(image, -1 if self.flip_x and self.flip_y else int(self.flip_x))
        return np.ascontiguousarray(image)

    def rotate_size(self, size: Size) -> Size:
        """Return the (width, height) `size` converted from stored to upright, or back."""
        return (size[1], size[0]) if self.transposed else size


@dataclass(frozen=True)
class FramePlanes:
    """A frame's native color planes, as writable and upright (H, W) views."""

    planes: list[Array]  # chroma planes may be subsampled
    black_levels: tuple[float, ...]  # each plane's sample value for black
    white_levels: tuple[float, ...]
    max_value: int  # of a sample at this bit depth

    @property
    def size(self) -> Size:
        """The (width, height) of the first plane."""
        return self.planes[0].shape[1], self.planes[0].shape[0]


class Frame(Protocol):
    """One image of a media source."""

    @property
    def pts(self) -> int: ...

    def to_bgr(self, size: Size) -> Array:
        """Return upright (H, W, 3) uint8 BGR at `size`, for detectors. Do not write to it."""

    def to_thumbnail(self, size: Size) -> Array:
        """Return a cheap (H, W) grayscale image at `size`, in an arbitrary fixed orientation."""

    def get_writable_planes(self) -> FramePlanes:
        """Return the planes that will be encoded."""


Frames = Generator[Frame, None, None]
# Modifies frames. It may read ahead, but must yield every frame once, in order.
Renderer = Callable[[Frames], Frames]


class MediaSource(Protocol):
    """A video, a photo, or any other sequence of frames."""

    @property
    def size(self) -> Size:
        """The upright (width, height) of the first frame, in stored pixels."""

    @property
    def pixel_aspect(self) -> float:
        """The width of an upright pixel divided by its height."""

    @property
    def time_base(self) -> Fraction:
        """Seconds per pts unit."""

    @property
    def duration_seconds(self) -> float:
        """The duration that the container declares, reliable enough only for progress."""

    def iter_frames(self, seek_pts: int | None = None) -> Frames:
        """Yield frames in presentation order. Frames before `seek_pts` may be skipped."""


def iter_frames_between(frames: Frames, first_pts: int, last_pts: int) -> Frames:
    """Yield the `frames` from `first_pts` to `last_pts` inclusive, then close `frames`."""
    with closing(frames):
        for frame in frames:
            if first_pts <= frame.pts <= last_pts:
                yield frame
            if frame.pts >= last_pts:
                return


def iter_frames_at(
    media: MediaSource, requested_pts: list[int]
) -> Generator[tuple[int, Frame], None, None]:
    """Yield each of the ascending `requested_pts` with the first frame of `media` at or after it.

    Seeks across long gaps instead of decoding them.
    """
    pending_pts = requested_pts[::-1]
    min_seek_gap_pts = MIN_SEEK_GAP_SECONDS / media.time_base
    while pending_pts:
        count_at_seek = len(pending_pts)
        with closing(media.iter_frames(pending_pts[-1])) as frames:
            for frame in frames:
                while pending_pts and pending_pts[-1] <= frame.pts:
                    yield pending_pts.pop(), frame
                if not pending_pts:
                    break
                has_advanced = len(pending_pts) < count_at_seek
                if has_advanced and pending_pts[-1] - frame.pts > min_seek_gap_pts:
                    break
            else:
                return


def downscale(image: Array, size: Size) -> Array:
    """Return `image` resized to the (width, height) `size`, or `image` itself if it has that size.

    Limits aliasing while reading as few pixels as possible.
    """
    if (image.shape[1], image.shape[0]) == size:
        return image
    if image.shape[1] <= 2 * size[0]:
        return cv2.resize(image, size)
    if image.shape[1] <= 4 * size[0] and len(image) > 2 * size[1]:  # exact halving has a fast path
        halved = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return cv2.resize(halved, size)
    oversampled = cv2.resize(image, (2 * size[0], 2 * size[1]))
    return cv2.resize(oversampled, size, interpolation=cv2.INTER_AREA)


def flatten_alpha(image: Array, alpha: Array, max_value: int) -> Array:
    """Return the (H, W, 3) uint8 `image` partly blended with a backdrop where it is transparent.

    The result shows both shapes drawn in `alpha` (any size, opaque at `max_value`) and the color
    under transparent pixels, so that detectors find faces in either.
    """
    if alpha.min() == max_value:
        return image
    resized_alpha = downscale(np.ascontiguousarray(alpha), get_image_size(image))
    transparency = 1 - resized_alpha.astype(np.float32) / max_value
    backdrop = 255 if image.mean() < 255 / 2 else 0
    weight = BACKDROP_WEIGHT * transparency[..., None]
    return np.asarray(image * (1 - weight) + backdrop * weight, np.uint8)


@dataclass
class ArrayFrame:
    """A `Frame` held as one uint8 or uint16 array: grayscale or RGB, with optional alpha."""

    pts: int
    pixels: Array  # (H, W) or (H, W, channels), as stored
    orientation: Orientation = Orientation()

    @property
    def _color_channels(self) -> Array:
        pixels = np.atleast_3d(self.pixels)
        return pixels[..., : 3 if pixels.shape[2] >= 3 else 1]

    def get_alpha(self) -> Array | None:
        """Return a writable, upright (H, W) view of the alpha channel, if there is one."""
        has_alpha = np.atleast_3d(self.pixels).shape[2] in (2, 4)
        return self.orientation.get_upright_view(self.pixels[..., -1]) if has_alpha else None

    def to_bgr(self, size: Size) -> Array:
        color = np.ascontiguousarray(self._color_channels)
        resized = downscale(color, self.orientation.rotate_size(size))
        if resized.dtype != np.uint8:
            resized = (resized >> 8).astype(np.uint8)
        conversion = cv2.COLOR_RGB2BGR if color.shape[2] == 3 else cv2.COLOR_GRAY2BGR
        image = self.orientation.copy_upright(cv2.cvtColor(resized, conversion))
        alpha = self.get_alpha()
        return image if alpha is None else flatten_alpha(image, alpha, np.iinfo(alpha.dtype).max)

    def to_thumbnail(self, size: Size) -> Array:
        return cv2.cvtColor(self.to_bgr(size), cv2.COLOR_BGR2GRAY)

    def get_writable_planes(self) -> FramePlanes:
        upright = self.orientation.get_upright_view(self._color_channels)
        planes = [upright[..., index] for index in range(upright.shape[2])]
        max_value = int(np.iinfo(upright.dtype).max)
        return FramePlanes(planes, (0,) * len(planes), (max_value,) * len(planes), max_value)
