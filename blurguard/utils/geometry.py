"""Image sizes, bounding boxes, path interpolation and greedy matching.

A box is `x1 y1 x2 y2` along an array's last axis, in pixels of the upright image. Functions of
boxes broadcast over the leading axes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Size = tuple[int, int]  # width, height
Box = tuple[float, float, float, float]

_MIN_AREA = 1e-9  # avoids division by zero for degenerate boxes
_MAX_UNHALVED_SPAN_SAMPLES = 256


def as_float32(values: ArrayLike) -> Array:
    """Return `values` as float32, the only floating type that every OpenCV function accepts."""
    return np.asarray(values, np.float32)


def get_image_size(image: Array) -> Size:
    """Return the (width, height) of an (H, W) or (H, W, C) `image`."""
    return image.shape[1], image.shape[0]


def compute_fit_scale(size: Sequence[float], max_pixels: float) -> float:
    """Return the factor, at most 1, that brings the area of `size` within `max_pixels`."""
    return min((max_pixels / (size[0] * size[1])) ** 0.5, 1)


def scale_size(size: Sequence[float], scale: float, min_side_px: int = 1) -> Size:
    """Return `size` times `scale`, rounded, with each side at least `min_side_px`."""
    return max(round(size[0] * scale), min_side_px), max(round(size[1] * scale), min_side_px)


def fit_size(size: Sequence[float], max_pixels: float, min_side_px: int = 1) -> Size:
    """Return `size` downscaled to about `max_pixels`, with each side at least `min_side_px`."""
    return scale_size(size, compute_fit_scale(size, max_pixels), min_side_px)


def compute_box_scale(old_size: Size, new_size: Size) -> Array:
    """Return the (4,) factors that map a box from an image of `old_size` to one of `new_size`."""
    return np.tile(np.divide(new_size, old_size), 2)


def compute_centers(boxes: Array) -> Array:
    """Return the (..., 2) centers of `boxes`."""
    return (boxes[..., :2] + boxes[..., 2:4]) / 2


def compute_box_dimensions(boxes: Array) -> Array:
    """Return the (..., 2) widths and heights of `boxes`."""
    return boxes[..., 2:4] - boxes[..., :2]


def compute_areas(boxes: Array) -> Array:
    """Return the areas of `boxes`, in square pixels."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def compute_box_sizes(boxes: Array) -> Array:
    """Return the square root of the area of each of `boxes`, in pixels."""
    return np.sqrt(np.maximum(compute_areas(boxes), _MIN_AREA))


def compute_norms(vectors: Array) -> Array:
    """Return the Euclidean norms of the (..., 2) `vectors`."""
    return np.hypot(vectors[..., 0], vectors[..., 1])


def make_boxes(centers: Array, dimensions: Array) -> Array:
    """Return (..., 4) boxes from (..., 2) `centers` and `dimensions` (width, height)."""
    return np.concatenate([centers - dimensions / 2, centers + dimensions / 2], axis=-1)


def has_overlap(a: Sequence[float], b: Sequence[float]) -> bool:
    """Return whether boxes `a` and `b` intersect. Touching edges do not count."""
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def compute_union_box(boxes: Sequence[Box | Array]) -> Box:
    """Return the smallest box that contains all of `boxes`."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def compute_intersection_area(a: Array, b: Array) -> Array:
    """Return the area of the intersection of boxes `a` and `b`, in square pixels."""
    sides = np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])
    sides = np.maximum(sides, 0)
    return sides[..., 0] * sides[..., 1]


def compute_iou(a: Array, b: Array) -> Array:
    """Return the intersection over union of boxes `a` and `b`. Pass `a[:, None]` for all pairs."""
    intersection = compute_intersection_area(a, b)
    return intersection / np.maximum(compute_areas(a) + compute_areas(b) - intersection, _MIN_AREA)


def compute_fraction_inside(boxes: Array, size: Size) -> Array:
    """Return the fraction of the area of each of `boxes` that lies within an image of `size`."""
    intersection = compute_intersection_area(boxes, np.array([0, 0, *size]))
    return intersection / np.maximum(compute_areas(boxes), _MIN_AREA)


def interpolate(times: Array, values: Array, query_times: Array) -> Array:
    """Return the (N, D) `values`, sampled at the ascending (N,) `times`, at `query_times`.

    Interpolation is linear between samples, and constant beyond the first and the last.
    """
    position = np.interp(query_times, times, np.arange(len(times)))
    before = position.astype(int)
    after = np.minimum(before + 1, len(times) - 1)
    weight = (position - before)[..., None]
    return values[before] * (1 - weight) + values[after] * weight


def simplify_path(times: Array, values: Array, tolerance: Array) -> list[int]:
    """Return the ascending indexes of the samples that Ramer-Douglas-Peucker simplification keeps.

    From those, `interpolate` restores each row of the (N, D) `values` at the (N,) `times` to
    within its entry in the (N,) `tolerance`.
    """
    indexes = {0, len(times) - 1}
    spans = [(0, len(times) - 1)]
    while spans:
        first, last = spans.pop()
        if last - first < 2:
            continue
        inner = slice(first + 1, last)
        weight = ((times[inner] - times[first]) / (times[last] - times[first]))[:, None]
        line = values[first] * (1 - weight) + values[last] * weight
        error = np.abs(values[inner] - line).max(axis=1) / tolerance[inner]
        if error.max() > 1:
            # Halving long spans keeps the worst case near-linear.
            is_long = last - first > _MAX_UNHALVED_SPAN_SAMPLES
            split = (first + last) // 2 if is_long else first + 1 + int(error.argmax())
            indexes.add(split)
            spans += [(first, split), (split, last)]
    return sorted(indexes)


def match_greedy(cost_matrix: Array, max_cost: float) -> list[tuple[int, int]]:
    """Return one-to-one (row, column) matches from the (N, M) `cost_matrix`, lowest cost first.

    Entries of `max_cost` or more are never matched.
    """
    rows, columns = np.nonzero(cost_matrix < max_cost)
    order = np.argsort(cost_matrix[rows, columns], kind="stable")
    matches: dict[int, int] = {}
    matched_columns: set[int] = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in matches and column not in matched_columns:
            matches[row] = column
            matched_columns.add(column)
    return list(matches.items())
