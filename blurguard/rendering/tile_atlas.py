"""The blur and alpha of many masks at once, computed on low-resolution tiles of one atlas.

A numpy call costs more than the arithmetic on one tile, so the masks in a crowd share their calls.
"""

from functools import cache, lru_cache
from math import ceil
from typing import NamedTuple

import cv2
import numpy as np

from blurguard.media.frame import FramePlanes
from blurguard.rendering.config import RendererConfig, StyleConfig
from blurguard.rendering.mask_timeline import HeadMask
from blurguard.segmentation.head_masks import Superellipse, apply_smoothstep, compute_edge_distances
from blurguard.segmentation.roi import PlaneRoi, quantize_alpha, to_storage_order
from blurguard.utils.geometry import Array, Size, as_float32

# Edge distances are stored as uint8.
DISTANCE_ZERO_LEVEL = 96
DISTANCE_LEVELS_PER_FEATHER = 80

# The shading template is a generic defocused face. It modulates the mean color that replaces the
# real one. In its coordinates, the face box spans -1 to 1.
TEMPLATE_SIDE_PX = 64
TEMPLATE_RADIUS = 2.0
TEMPLATE_ROLL_STEP_DEGREES = 15
MEAN_FILL_RADIUS = 1.1  # half the side of the square that holds the mean color
CORNER_WEIGHT = (
    0.02  # in the blur, of that square outside the face's oval: the surroundings fill it
)
SHADING_GAUSSIANS = (  # center, radii, gain
    ((0, -0.55), (0.6, 0.3), 0.2),  # forehead
    ((-0.42, -0.15), (0.3, 0.2), -0.2),  # eyes
    ((0.42, -0.15), (0.3, 0.2), -0.2),
    ((0, 0.22), (0.65, 0.28), 0.2),  # cheeks
    ((0, 0.62), (0.35, 0.15), -0.08),  # mouth
)


class Tile(NamedTuple):
    """One mask's area of the frame, and its size in an atlas."""

    mask: HeadMask
    shape: Superellipse  # the mask's shape, dilated
    roi: PlaneRoi
    grid_size: Size
    padding_px: int  # around `roi` for edge distances, as upscaling flattens the outer half cell


def build_tile(frame_planes: FramePlanes, mask: HeadMask, config: StyleConfig) -> Tile | None:
    """Return the tile of `mask` in `frame_planes`, or None if it is off screen."""
    shape = mask.shape.dilate(config.mask_dilation_feathers * mask.shape.feather)
    if not (roi := PlaneRoi(frame_planes, shape.bounds)):
        return None
    cell_px = config.blur_cell_feathers * mask.shape.feather
    return Tile(mask, shape, roi, roi.compute_grid_size(cell_px), ceil(cell_px / 2))


class TileAtlas:
    """Vertically stacked `tiles`: any number of heads, or one drawn region.

    It samples `frame_planes` on creation, so each face must already hold its mean color.
    """

    def __init__(
        self, frame_planes: FramePlanes, tiles: list[Tile], config: RendererConfig
    ) -> None:
        self._frame_planes, self._tiles, self._config = frame_planes, tiles, config.style
        shape = tiles[0].shape
        if shape.is_rectangle:
            radius_feathers = min(shape.rx, shape.ry) / shape.feather
        else:
            radius_feathers = 1 / config.head_mask.feather_fraction
        sigma_feathers = config.style.blur_sigma_fraction * radius_feathers
        self._sigma_cells = sigma_feathers / config.style.blur_cell_feathers
        self._kernel_radius = round(config.style.blur_kernel_radius_sigmas * self._sigma_cells)
        self._column_count = max(tile.grid_size[0] for tile in tiles)
        # The gap below each tile keeps the blur from mixing it with the next.
        self._rows_per_tile = max(tile.grid_size[1] for tile in tiles) + self._kernel_radius
        layouts = [
            (tile.roi.left, tile.roi.top, *tile.roi.size, *tile.grid_size, tile.padding_px)
            for tile in tiles
        ]
        self._layouts = as_float32(layouts).T[..., None]
        self._blurred_planes = self._blur_tiles()
        self._distance_levels = self._quantize_edge_distances()

    def extract_blurred_planes(self, tile_index: int) -> list[Array]:
        """Return the blur of the tile at `tile_index`, as upright planes for linear upscaling."""
        window, tile = self._get_window(tile_index), self._tiles[tile_index]
        planes = [plane[window] for plane in self._blurred_planes]
        if self._config.blur_cell_feathers * tile.shape.feather > self._config.max_linear_cell_px:
            for plane_index, view in enumerate(tile.roi.upright_views):
                if view.shape == tile.roi.upright_views[0].shape:  # not subsampled
                    planes[plane_index] = cv2.pyrUp(planes[plane_index])
        return planes

    def compute_weight(self, tile_index: int) -> Array:
        """Return the alpha of the tile at `tile_index`, for `PlaneRoi.blend_quantized`.

        It upscales the edge distance, which interpolates far better than the alpha itself.
        """
        mask, _, roi, _, padding = self._tiles[tile_index]
        height, width = roi.storage_views[0].shape
        levels = self._distance_levels[self._get_window(tile_index)]
        levels = to_storage_order(levels, roi.upright_views[0])
        upscaled = cv2.resize(levels, (width + 2 * padding, height + 2 * padding))
        dtype, opacity = roi.storage_views[0].dtype, round(mask.opacity, 2)
        weight_lut = _build_weight_lut(dtype, opacity, self._config.alpha_gain)
        return cv2.LUT(upscaled[padding:-padding, padding:-padding], weight_lut)

    def _get_window(self, tile_index: int) -> tuple[slice, slice]:
        (columns, rows), top = self._tiles[tile_index].grid_size, tile_index * self._rows_per_tile
        return slice(top, top + rows), slice(columns)

    def _compute_cell_centers(self, with_padding: bool) -> tuple[Array, Array]:
        """Return the (tiles, columns) x and (tiles, rows) y coordinates, in frame pixels."""
        left, top, width, height, columns, rows, padding = self._layouts
        padding = padding if with_padding else 0
        column_centers = np.arange(0.5, self._column_count, dtype=np.float32)
        row_centers = np.arange(0.5, self._rows_per_tile, dtype=np.float32)
        return (
            left - padding + column_centers * ((width + 2 * padding) / columns),
            top - padding + row_centers * ((height + 2 * padding) / rows),
        )

    def _quantize_edge_distances(self) -> Array:
        shapes = [tile.shape for tile in self._tiles]
        distances = compute_edge_distances(shapes, *self._compute_cell_centers(with_padding=True))
        levels = DISTANCE_ZERO_LEVEL + 0.5 + DISTANCE_LEVELS_PER_FEATHER * distances
        return np.clip(levels, 0, 255).astype(np.uint8).reshape(-1, self._column_count)

    def _sample_frame(self) -> tuple[Array, Array]:
        """Return the (planes, H, W) atlas, supersampled 2 x 2, and (H, W) ones on tiles' cells."""
        planes = self._frame_planes.planes
        height, width = len(self._tiles) * self._rows_per_tile, self._column_count
        samples = np.zeros((len(planes), 2 * height, 2 * width), planes[0].dtype)
        coverage = np.zeros((height, width), np.float32)
        for tile_index, (_, _, roi, (columns, rows), _) in enumerate(self._tiles):
            top = tile_index * self._rows_per_tile
            coverage[top : top + rows, :columns] = 1
            targets = samples[:, 2 * top : 2 * (top + rows), : 2 * columns]
            views = zip(targets, roi.upright_views, roi.storage_views, strict=True)
            for upright_target, upright_view, storage_view in views:
                target = to_storage_order(upright_target, upright_view)
                target[:] = cv2.resize(storage_view, target.shape[::-1])
        stacked = samples.reshape(-1, 2 * width)
        halved = cv2.resize(stacked, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return as_float32(halved).reshape(len(planes), height, width), coverage

    def _blur_tiles(self) -> list[Array]:
        """Return the normalized blur of each face's surroundings and of its shading template."""
        planes, weight = self._sample_frame()
        shaded_weight = weight
        if not self._tiles[0].shape.is_rectangle:
            masks = [tile.mask for tile in self._tiles]
            xs, ys = self._compute_cell_centers(with_padding=False)
            template_weight, gain = _sample_templates(masks, xs, ys)
            weight = weight * template_weight
            shaded_weight = weight * gain
        black = as_float32(self._frame_planes.black_levels)[:, None, None]
        weighted_sum = self._apply_gaussian((planes - black) * shaded_weight)
        above_black = weighted_sum / (self._apply_gaussian(weight) + 1e-9)
        samples = np.clip(above_black + (black + 0.5), 0, self._frame_planes.max_value)
        return list(samples.astype(self._frame_planes.planes[0].dtype))

    def _apply_gaussian(self, cells: Array) -> Array:
        stacked, kernel_size = cells.reshape(-1, self._column_count), 2 * self._kernel_radius + 1
        blurred = cv2.GaussianBlur(
            stacked, (kernel_size, kernel_size), self._sigma_cells, borderType=cv2.BORDER_CONSTANT
        )
        return blurred.reshape(cells.shape)


@cache
def _build_weight_lut(dtype: np.dtype, opacity: float, alpha_gain: float) -> Array:
    """Return the (256,) blend weights of the quantized edge distances."""
    distances = (np.arange(256) - DISTANCE_ZERO_LEVEL) / DISTANCE_LEVELS_PER_FEATHER
    alpha = np.minimum(alpha_gain * apply_smoothstep(distances), 1)
    return quantize_alpha(opacity * alpha, dtype)


def _sample_templates(masks: list[HeadMask], xs: Array, ys: Array) -> tuple[Array, Array]:
    """Return each cell's blur weight and shading gain, as (N * H, W) arrays.

    Row i of (N, W) `xs` and (N, H) `ys` is the grid of mask i, in frame pixels.
    """
    step = TEMPLATE_ROLL_STEP_DEGREES
    rolls = [round(mask.shape.roll_degrees / step) * step for mask in masks]
    unique_rolls = sorted(set(rolls))
    templates = cv2.vconcat([_build_template(roll) for roll in unique_rolls])
    x1, y1, x2, y2 = as_float32([mask.face_box for mask in masks]).T[..., None]
    columns, rows = _to_template_pixels(xs, x1, x2), _to_template_pixels(ys, y1, y2)
    rows += as_float32([[TEMPLATE_SIDE_PX * unique_rolls.index(roll)] for roll in rolls])
    map_x = columns.repeat(ys.shape[1], axis=0)
    map_y = rows.reshape(-1, 1).repeat(xs.shape[1], axis=1)
    weight, gain = cv2.split(cv2.remap(templates, map_x, map_y, cv2.INTER_LINEAR))
    return weight, gain


def _to_template_pixels(coordinates: Array, box_start: Array, box_end: Array) -> Array:
    scale = TEMPLATE_SIDE_PX / TEMPLATE_RADIUS / (box_end - box_start)
    pixels = (coordinates - (box_start + box_end) / 2) * scale + (TEMPLATE_SIDE_PX - 1) / 2
    return np.minimum(np.maximum(pixels, 0), TEMPLATE_SIDE_PX - 1)


@lru_cache
def _build_template(roll_degrees: int) -> Array:
    """Return the (side, side, 2) blur weight and shading gain of a face at `roll_degrees`."""
    axis = np.linspace(-TEMPLATE_RADIUS, TEMPLATE_RADIUS, TEMPLATE_SIDE_PX)
    xs, ys = np.meshgrid(axis, axis)
    is_corner = (np.maximum(np.abs(xs), np.abs(ys)) < MEAN_FILL_RADIUS) & (np.hypot(xs, ys) > 1)
    rotated = (xs + 1j * ys) * np.exp(-1j * np.radians(roll_degrees))
    gain = 1 + sum(
        amplitude * np.exp(-(((rotated.real - x) / rx) ** 2) - ((rotated.imag - y) / ry) ** 2)
        for (x, y), (rx, ry), amplitude in SHADING_GAUSSIANS
    )
    return as_float32(np.dstack([np.where(is_corner, CORNER_WEIGHT, 1), gain]))
