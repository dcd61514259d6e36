"""Detects the soft shadow around a person, as an area that is darker than in other frames.

If kept, it would move on without its owner; if copied as background, it would darken the fill.
It is detectable only with a steady camera, where an oversized mask does no harm.
"""

from typing import NamedTuple

import cv2
import numpy as np

from blurguard.inpainting.alignment import build_resize_matrix, warp
from blurguard.inpainting.reference_frames import ReferenceFrame
from blurguard.inpainting.sliding_window import AlignedReference
from blurguard.media.frame import downscale
from blurguard.segmentation.person_masks import PersonMask, dilate_mask, select_components
from blurguard.utils.geometry import Array, as_float32, compute_box_sizes, get_image_size

CELL_PX = 3  # at the work size
SMOOTHING_KERNEL_CELLS = (3, 3)
SEARCH_RADIUS_FACE_SIZES = 4.0
MARGIN_FACE_SIZES = 0.35
MAX_RESIDUAL_LEVELS = 4.5  # above this, the camera is not steady
MIN_DARKENING_LEVELS = 3.0
NOISE_FACTOR = 2.0  # times the noise, added to that threshold
SAMPLE_STRIDE = 5
QUANTILE_COUNT = 9
# An area that is this much darker and this large is an object, not a shadow.
MIN_OBJECT_LEVELS = 45
MIN_OBJECT_AREA_SQUARE_FACE_SIZES = 1.0


class _Difference(NamedTuple):
    """Between a frame and another view of its background, in gray levels."""

    darkening: Array
    noise: float  # the median near people
    residual: float  # the mean everywhere, which parallax raises


def detect_shadows(
    anchor: ReferenceFrame, people: list[int], views: list[AlignedReference]
) -> dict[int, PersonMask]:
    """Return the shadow masks of `people` in `anchor`, by id, from comparison with `views`.

    Each includes the person and a margin, for whatever the person mask missed.
    """
    size = get_image_size(anchor.gray)
    grid = size[0] // CELL_PX, size[1] // CELL_PX
    body_cells = {
        person: _downscale_mask(anchor.bodies[person].to_frame_mask(size), grid)
        for person in people
    }
    face_sizes = {
        person: float(compute_box_sizes(anchor.bodies[person].face_box)) / CELL_PX
        for person in people
    }
    search_cells = {
        person: dilate_mask(body_cells[person], SEARCH_RADIUS_FACE_SIZES * face_sizes[person])
        for person in people
    }
    ground = ~_downscale_mask(~anchor.initial_background, grid) & ~np.maximum.reduce(
        list(body_cells.values())
    )
    differences = _compute_differences(
        anchor, views, ground, np.maximum.reduce(list(search_cells.values()))
    )
    if (
        not differences
        or np.median([entry.residual for entry in differences]) > MAX_RESIDUAL_LEVELS
    ):
        return {}
    darkening = np.maximum.reduce([entry.darkening for entry in differences])
    noise, shadows = float(np.median([entry.noise for entry in differences])), {}
    for person in people:
        cells = _segment_shadow(
            darkening, noise, body_cells[person], search_cells[person], face_sizes[person]
        )
        mask = cv2.compare(cv2.resize(cells, size), 0, cv2.CMP_GT) & ~anchor.build_others_mask(
            person
        )
        x, y, width, height = cv2.boundingRect(mask)
        if width:
            mask = mask[y : y + height, x : x + width].copy()
            shadows[person] = PersonMask(anchor.bodies[person].face_box, (x, y), mask, mask)
    return shadows


def _segment_shadow(
    darkening: Array, noise: float, body_cells: Array, search_cells: Array, face_size: float
) -> Array:
    objects = _filter_small_components(
        cv2.compare(darkening, MIN_OBJECT_LEVELS, cv2.CMP_GT),
        MIN_OBJECT_AREA_SQUARE_FACE_SIZES * face_size**2,
    )
    allowed = search_cells & ~dilate_mask(objects, MARGIN_FACE_SIZES * face_size + 1)
    shade = (
        cv2.compare(darkening, MIN_DARKENING_LEVELS + NOISE_FACTOR * noise, cv2.CMP_GT) & allowed
    )
    return (
        select_components(
            dilate_mask(shade | body_cells, MARGIN_FACE_SIZES * face_size + 1), body_cells
        )
        & allowed
    )


def _downscale_mask(mask: Array, grid: tuple[int, int]) -> Array:
    """Return the cells of `grid` that `mask` overlaps."""
    return cv2.compare(cv2.resize(cv2.dilate(mask, None), grid), 0, cv2.CMP_GT)


def _compute_differences(
    anchor: ReferenceFrame, views: list[AlignedReference], ground: Array, search_cells: Array
) -> list[_Difference]:
    grid = get_image_size(ground)
    anchor_gray, from_cells = (
        as_float32(downscale(anchor.gray, grid)),
        build_resize_matrix(grid, get_image_size(anchor.gray)),
    )
    differences = []
    for reference, matrix in views:
        to_view = np.linalg.inv(from_cells) @ matrix @ from_cells
        view_gray = warp(downscale(reference.gray, grid), to_view, grid)
        visible_mask = ground & warp(
            ~_downscale_mask(~reference.initial_background, grid), to_view, grid, mask=True
        )
        if not cv2.countNonZero(visible_mask & search_cells):
            continue
        difference, weight = (
            _match_exposure(anchor_gray, view_gray, visible_mask) - anchor_gray,
            as_float32(visible_mask > 0),
        )
        noise = float(np.median(np.abs(difference[(visible_mask & search_cells) > 0])))
        darkening = cv2.blur(difference * weight, SMOOTHING_KERNEL_CELLS) * weight
        differences.append(
            _Difference(darkening, noise, cv2.mean(np.abs(darkening), visible_mask)[0])
        )
    return differences


def _match_exposure(anchor_gray: Array, view_gray: Array, visible_mask: Array) -> Array:
    """Match quantiles, since auto-exposure reacts to people who enter the frame."""
    target, source = (
        np.sort(gray[visible_mask > 0][::SAMPLE_STRIDE]) for gray in (anchor_gray, view_gray)
    )
    ranks = np.linspace(0, len(target) - 1, QUANTILE_COUNT).astype(int)
    levels = np.arange(256)
    curve = levels + np.interp(levels, source[ranks], target[ranks] - source[ranks])
    return cv2.LUT(view_gray, as_float32(curve))


def _filter_small_components(mask: Array, area: float) -> Array:
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask)
    return mask * (stats[:, cv2.CC_STAT_AREA] > area)[labels]
