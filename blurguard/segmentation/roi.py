"""Rectangular regions of interest (ROIs) in a frame's planes, and alpha blending into them.

A frame's planes are upright views, which for rotated media are transposed or flipped in memory.
"Storage order" is the orientation in memory, the only one that OpenCV processes without a copy.
"""

from math import ceil, floor

import cv2
import numpy as np

from blurguard.media.frame import FramePlanes, downscale
from blurguard.utils.geometry import Array, Box, Size, as_float32, get_image_size

ALIGNMENT_PX = 4  # a multiple of every chroma subsampling factor


class PlaneRoi:
    """Writable views of `bounds`, aligned outward and clipped to the frame; falsy if empty.

    A "fill" is a list with one array per plane, each shaped like its entry in `storage_views`.
    """

    def __init__(self, frame_planes: FramePlanes, bounds: Box) -> None:
        self.frame_planes = frame_planes
        width, height = frame_planes.size
        x1, y1, x2, y2 = bounds
        self.left = max(floor(x1 / ALIGNMENT_PX), 0) * ALIGNMENT_PX
        self.top = max(floor(y1 / ALIGNMENT_PX), 0) * ALIGNMENT_PX
        right = max(min(ceil(x2 / ALIGNMENT_PX) * ALIGNMENT_PX, width), self.left)
        bottom = max(min(ceil(y2 / ALIGNMENT_PX) * ALIGNMENT_PX, height), self.top)
        self.size = right - self.left, bottom - self.top
        self.bounds: Box = self.left, self.top, right, bottom
        self.upright_views = crop_planes(frame_planes, self.bounds)
        self.storage_views = [to_storage_order(view, view) for view in self.upright_views]

    def __bool__(self) -> bool:
        return bool(self.size[0] and self.size[1])

    def compute_grid_size(self, max_cell_px: float) -> Size:
        """Return the (columns, rows) of the coarsest grid with cells of at most `max_cell_px`."""
        width, height = self.size
        return max(ceil(width / max_cell_px), 1), max(ceil(height / max_cell_px), 1)

    def compute_cell_centers(self, grid_size: Size) -> tuple[Array, Array]:
        """Return the (columns,) x and (rows,) y centers of a `grid_size` grid, in frame pixels."""
        origin = self.left, self.top
        xs, ys = (
            (np.arange(count, dtype=np.float32) + 0.5) * (length / count) + start
            for count, length, start in zip(grid_size, self.size, origin, strict=True)
        )
        return xs, ys

    def downscale_planes(self, grid_size: Size) -> Array:
        """Return the ROI at `grid_size`, as an upright (rows, columns, planes) float32 image."""
        image = cv2.merge([downscale(view, grid_size) for view in self.upright_views])
        return as_float32(image).reshape(*grid_size[::-1], -1)

    def copy_pixels(self) -> list[Array]:
        """Return the ROI's current pixels as a fill."""
        return [view.copy() for view in self.storage_views]

    def resize_image(self, image: Array, interpolation: int = cv2.INTER_LINEAR) -> list[Array]:
        """Return a fill from an upright (H, W, planes) float `image` of any size."""
        samples = image.clip(0, self.frame_planes.max_value) + 0.5
        samples = samples.astype(self.upright_views[0].dtype)
        planes = [samples[..., index] for index in range(len(self.upright_views))]
        return self.resize_planes(planes, interpolation)

    def resize_planes(
        self, planes: list[Array], interpolation: int = cv2.INTER_LINEAR
    ) -> list[Array]:
        """Return a fill from upright `planes` of any size, in the frame's dtype."""
        views = zip(planes, self.upright_views, self.storage_views, strict=True)
        return [
            cv2.resize(
                to_storage_order(plane, upright), stored.shape[::-1], interpolation=interpolation
            )
            for plane, upright, stored in views
        ]

    def blend(self, fill: list[Array], alpha: Array) -> None:
        """Blend `fill` into the frame. `alpha` is upright, of any size, and from 0 to 1."""
        first_view = self.upright_views[0]
        weight = to_storage_order(quantize_alpha(alpha, first_view.dtype), first_view)
        self.blend_quantized(fill, cv2.resize(weight, get_image_size(self.storage_views[0])))

    def blend_quantized(self, fill: list[Array], weight: Array) -> None:
        """Blend `fill` into the frame. `weight` is a `quantize_alpha` result, in storage order."""
        max_value, inverse_weight = self.frame_planes.max_value, ~weight
        needs_clipping = max_value != _get_max_weight(weight.dtype)
        for view, foreground in zip(self.storage_views, fill, strict=True):
            if weight.shape != view.shape:
                weight = cv2.resize(weight, get_image_size(view))
                inverse_weight = ~weight
            blended = blend_plane(foreground, view, weight, inverse_weight)
            view[:] = np.minimum(blended, max_value) if needs_clipping else blended


def blend_plane(
    foreground: Array, background: Array, weight: Array, inverse_weight: Array
) -> Array:
    """Return the alpha blend of `foreground` over `background`.

    All four arrays share one shape and unsigned dtype, whose maximum is opaque. `inverse_weight`
    is `~weight`, which planes can share. Integer arithmetic is several times faster than float.
    """
    scale = 1 / _get_max_weight(weight.dtype)
    return cv2.add(
        cv2.multiply(foreground, weight, None, scale),
        cv2.multiply(background, inverse_weight, None, scale),
    )


def quantize_alpha(alpha: Array, dtype: np.dtype) -> Array:
    """Return `alpha`, from 0 to 1, scaled to the full range of the unsigned `dtype`."""
    return (alpha * _get_max_weight(dtype) + 0.5).astype(dtype)


def _get_max_weight(dtype: np.dtype) -> int:
    return (1 << 8 * dtype.itemsize) - 1


def to_storage_order(upright: Array, reference: Array) -> Array:
    """Return a view of the 2-D array `upright`, oriented as the view `reference` is in memory."""
    row_stride, column_stride = reference.strides
    if row_stride >= column_stride > 0:
        return upright
    unflipped = upright[:: -1 if row_stride < 0 else 1, :: -1 if column_stride < 0 else 1]
    return unflipped.T if abs(column_stride) > abs(row_stride) else unflipped


def crop_planes(frame_planes: FramePlanes, box: Box) -> list[Array]:
    """Return, for each of `frame_planes`, an upright view of the samples that `box` overlaps."""
    width, height = frame_planes.size
    x1, y1, x2, y2 = box
    left, top, right, bottom = int(max(x1, 0)), int(max(y1, 0)), ceil(max(x2, 0)), ceil(max(y2, 0))
    views = [frame_planes.planes[0][top:bottom, left:right]]
    for plane in frame_planes.planes[1:]:
        step_x, step_y = round(width / plane.shape[1]), round(height / plane.shape[0])
        rows = slice(top // step_y, -(-bottom // step_y))
        views.append(plane[rows, left // step_x : -(-right // step_x)])
    return views
