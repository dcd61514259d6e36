"""Plan tracks: lists of keyframes in ascending pts order, interpolated linearly."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from blurguard.utils.geometry import Array, Box, compute_box_sizes, simplify_path

Keyframe = tuple[int, int, int, int, int]  # pts, x1, y1, x2, y2
PtsRange = tuple[int, int]  # first and last pts, both inclusive

SIMPLIFICATION_TOLERANCE_FACE_SIZES = 0.05


def build_track(pts: Array, boxes: Array) -> list[Keyframe]:
    """Return a simplified track through the (N, 4) `boxes` at the ascending (N,) `pts`."""
    tolerance_px = np.maximum(SIMPLIFICATION_TOLERANCE_FACE_SIZES * compute_box_sizes(boxes), 1)
    indexes = simplify_path(pts, boxes, tolerance_px)
    rounded = np.round(boxes[indexes]).astype(np.int64)
    rounded[:, 2:] = np.maximum(rounded[:, 2:], rounded[:, :2] + 1)
    rows = (map(_intern_int, row) for row in np.column_stack([pts[indexes], rounded]).tolist())
    return [(keyframe_pts, x1, y1, x2, y2) for keyframe_pts, x1, y1, x2, y2 in rows]


@lru_cache(8192)
def _intern_int(value: int) -> int:
    """Return one object for equal values, which halves the memory of a long plan."""
    return value


def make_static_track(box: Sequence[int], first_pts: int, last_pts: int) -> list[Keyframe]:
    """Return a track that holds `box` from `first_pts` to `last_pts`."""
    x1, y1, x2, y2 = box
    return [(pts, x1, y1, x2, y2) for pts in dict.fromkeys((first_pts, last_pts))]


def interpolate_box_and_velocity(
    track: list[Keyframe], pts: int
) -> tuple[Box, tuple[float, float]]:
    """Return the box of `track` at `pts`, and its center's (x, y) velocity in pixels per pts.

    Beyond either end of the track, the box is that of the nearest keyframe.
    """
    index = min(max(bisect_left(track, (pts,)), 1), len(track) - 1)
    before, after = track[index - 1], track[index]
    duration = max(after[0] - before[0], 1)
    fraction = min(max((pts - before[0]) / duration, 0), 1)
    x1, y1, x2, y2 = (before[i] + (after[i] - before[i]) * fraction for i in (1, 2, 3, 4))
    dx = (after[1] + after[3] - before[1] - before[3]) / 2
    dy = (after[2] + after[4] - before[2] - before[4]) / 2
    return (x1, y1, x2, y2), (dx / duration, dy / duration)


def interpolate_keyframe(track: list[Keyframe], pts: int) -> Keyframe:
    """Return a keyframe of `track` at `pts`, rounded to a box of at least 1x1 pixels."""
    x1, y1, x2, y2 = map(round, interpolate_box_and_velocity(track, pts)[0])
    return pts, x1, y1, max(x2, x1 + 1), max(y2, y1 + 1)


def split_track(track: list[Keyframe], pts: int) -> tuple[list[Keyframe], list[Keyframe]]:
    """Return the parts of `track` up to `pts` - 1 and from `pts` on. Either may be empty."""
    if not track or pts <= track[0][0]:
        return [], track
    if pts > track[-1][0]:
        return track, []
    head = [keyframe for keyframe in track if keyframe[0] < pts - 1]
    tail = [keyframe for keyframe in track if keyframe[0] > pts]
    return [*head, interpolate_keyframe(track, pts - 1)], [interpolate_keyframe(track, pts), *tail]


def partition_track(
    track: list[Keyframe], pts_ranges: Iterable[PtsRange]
) -> tuple[list[list[Keyframe]], list[list[Keyframe]]]:
    """Return the non-empty parts of `track` inside `pts_ranges`, and those outside them."""
    inside, outside = [], []
    remainder = track
    for first_pts, last_pts in sorted(pts_ranges):
        head, remainder = split_track(remainder, first_pts)
        part, remainder = split_track(remainder, last_pts + 1)
        inside.append(part)
        outside.append(head)
    return list(filter(None, inside)), list(filter(None, [*outside, remainder]))
