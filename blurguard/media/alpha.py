"""Keeps faces from surviving in an alpha plane, or in the color under transparent pixels."""

from collections.abc import Callable
from contextlib import closing
from typing import Protocol, runtime_checkable

import cv2
import numpy as np

from blurguard.media.frame import FramePlanes, Frames, Renderer
from blurguard.utils.geometry import Array, get_image_size

FRINGE_PX = 2  # players blend the color of this many transparent pixels into a visible edge
MAX_TRANSPARENT_OPACITY = 1 / 100  # lossy codecs leave transparent pixels slightly above zero


@runtime_checkable
class AlphaFrame(Protocol):
    """A frame that may have an alpha plane."""

    def get_alpha(self) -> Array | None: ...

    def get_writable_planes(self) -> FramePlanes: ...


def clear_transparent_pixels(frame: AlphaFrame) -> None:
    """Fill the fully transparent pixels of `frame` with its mean color, in place."""
    frame_planes = frame.get_writable_planes()  # before `get_alpha`: it may reallocate the planes
    alpha = frame.get_alpha()
    if alpha is None:
        return
    threshold = MAX_TRANSPARENT_OPACITY * frame_planes.max_value
    transparent_mask = np.ascontiguousarray(alpha <= threshold, np.uint8)
    if not transparent_mask.any():
        return
    invisible_mask = cv2.erode(transparent_mask, None, iterations=FRINGE_PX)
    for plane, black_level in zip(frame_planes.planes, frame_planes.black_levels, strict=True):
        is_invisible = _resize_mask(invisible_mask, plane) > 0
        plane[is_invisible] = black_level if is_invisible.all() else plane[~is_invisible].mean()


def wrap_with_alpha_redaction(renderer: Renderer, render_matte: Callable[[int], Array]) -> Renderer:
    """Return a renderer that runs `renderer`, then makes alpha uniform in each redacted region.

    A pixel is redacted if `renderer` changed it, or if it is nonzero in the (H, W) mask that
    `render_matte` returns for the frame's pts.
    """

    def render_frames(frames: Frames) -> Frames:
        original_planes: dict[int, Array] = {}  # each frame's first plane, by pts

        def record_originals() -> Frames:
            with closing(frames):
                for frame in frames:
                    original_planes[frame.pts] = frame.get_writable_planes().planes[0].copy()
                    yield frame

        with closing(renderer(record_originals())) as rendered_frames:
            for frame in rendered_frames:
                is_changed = frame.get_writable_planes().planes[0] != original_planes.pop(frame.pts)
                if isinstance(frame, AlphaFrame) and (alpha := frame.get_alpha()) is not None:
                    is_in_matte = _resize_mask(render_matte(frame.pts), alpha) > 0
                    _average_alpha_per_region(alpha, is_changed | is_in_matte)
                yield frame

    return render_frames


def _average_alpha_per_region(alpha: Array, redacted_mask: Array) -> None:
    # Closing includes the scattered pixels that were rendered in their original color.
    closed_mask = cv2.morphologyEx(
        np.ascontiguousarray(redacted_mask, np.uint8), cv2.MORPH_CLOSE, None, iterations=FRINGE_PX
    )
    is_inside = closed_mask > 0
    labels = cv2.connectedComponents(closed_mask)[1][is_inside]
    means = np.bincount(labels, alpha[is_inside]) / np.maximum(np.bincount(labels), 1)
    alpha[is_inside] = np.round(means[labels])


def _resize_mask(mask: Array, plane: Array) -> Array:
    return cv2.resize(mask, get_image_size(plane), interpolation=cv2.INTER_NEAREST)
