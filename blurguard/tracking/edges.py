"""Extra box paths at the frame's edges, where a truncated face escapes detection.

A path is a pair of arrays: pts (N,) and boxes (N, 4), in analysis pixels.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from blurguard.tracking.cooccurrence import LinkedTracks
from blurguard.tracking.scan import Scan
from blurguard.utils.geometry import (
    Array,
    compute_box_sizes,
    compute_centers,
    compute_fraction_inside,
)


@dataclass(frozen=True)
class EdgeConfig:
    """Tunables of `extend_tracks_at_edges` and `duplicate_across_seam`."""

    extension_seconds: float = 0.4
    max_edge_distance_face_sizes: float = 1.0  # from the face's center
    min_inside_fraction: float = 0.25  # of the box; with less, the face has left the frame
    mask_margin_face_sizes: float = 0.6  # how far a mask may extend beyond its box


DEFAULT_EDGE_CONFIG = EdgeConfig()


def extend_tracks_at_edges(
    tracks: LinkedTracks, scan: Scan, config: EdgeConfig = DEFAULT_EDGE_CONFIG
) -> Iterator[tuple[Array, Array]]:
    """Yield a path before or after each of `tracks` that starts or ends at an edge of the frame.

    Each path is fixed to the background by the camera motion of `scan`, and stays within the shot.
    """
    extension_pts = round(config.extension_seconds / scan.seconds_per_pts)
    for track in tracks:
        for end_index, direction in ((0, -1), (-1, 1)):
            pts, box = int(track.pts[end_index]), track.boxes[end_index]
            center = compute_centers(box)
            edge_distance_px = min(*center, *(scan.size - center))
            if (
                edge_distance_px > config.max_edge_distance_face_sizes * compute_box_sizes(box)
                or scan.is_timelapse_at(pts)
                or compute_fraction_inside(box, scan.size) < config.min_inside_fraction
            ):
                continue
            limit_pts = np.clip(pts + direction * extension_pts, *scan.shots.get_bounds(pts))
            first_pts, last_pts = sorted((pts, limit_pts))
            indexes = np.arange(*np.searchsorted(scan.pts, (first_pts, last_pts + 1)))
            if len(indexes) > 1:
                shifts = np.cumsum(scan.camera_motion[indexes] @ (*center, 1) - center, axis=0)
                anchor_shift = shifts[0 if direction > 0 else -1]
                yield scan.pts[indexes], box + np.tile(shifts - anchor_shift, 2)


def duplicate_across_seam(
    pts: Array, boxes: Array, width_px: int, config: EdgeConfig = DEFAULT_EDGE_CONFIG
) -> list[tuple[Array, Array]]:
    """Return the path (`pts`, `boxes`), and a copy shifted by `width_px` for each edge it touches.

    This is for panoramas, whose left and right edges are continuous.
    """
    margins = config.mask_margin_face_sizes * compute_box_sizes(boxes)
    offset = np.array([width_px, 0, width_px, 0])
    paths = [(pts, boxes)]
    if (boxes[:, 2] + margins > width_px).any():
        paths.append((pts, boxes - offset))
    if (boxes[:, 0] - margins < 0).any():
        paths.append((pts, boxes + offset))
    return paths
