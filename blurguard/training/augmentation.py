"""Data augmentation, against overfitting to the colors, sizes and durations of a few clips."""

from contextlib import closing
from dataclasses import dataclass, replace

import cv2
import numpy as np

from blurguard.media.frame import ArrayFrame, Frames, MediaSource
from blurguard.tracking.tracks import FaceTrack
from blurguard.training.dataset import LabeledClip
from blurguard.utils.geometry import Array, compute_box_scale, scale_size


@dataclass(frozen=True)
class AugmentationConfig:
    scale_range: tuple[float, float] = (0.5, 0.8)
    min_short_side_px: int = 270
    max_hue_rotation_degrees: float = 40  # in either direction
    saturation_range: tuple[float, float] = (0.1, 1.1)
    max_log_gamma: float = 0.45  # in either direction; varies skin lightness
    excerpt_seconds: tuple[float, ...] = (0.7, 1.0, 2.0)


DEFAULT_AUGMENTATION_CONFIG = AugmentationConfig()


class AugmentedSource:
    """A `MediaSource` that mirrors, downscales and recolors `original`, as `seed` determines."""

    def __init__(
        self,
        original: MediaSource,
        seed: int,
        config: AugmentationConfig = DEFAULT_AUGMENTATION_CONFIG,
    ) -> None:
        rng = np.random.default_rng(seed)
        min_scale = config.min_short_side_px / min(original.size)
        scale = min(max(rng.uniform(*config.scale_range), min_scale), 1)
        self._original = original
        self.size = scale_size(original.size, scale)
        self.pixel_aspect = original.pixel_aspect
        self.time_base = original.time_base
        self.duration_seconds = original.duration_seconds
        max_degrees = config.max_hue_rotation_degrees
        hue_radians = np.radians(rng.uniform(-max_degrees, max_degrees))
        saturation = rng.uniform(*config.saturation_range)
        # Rodrigues' rotation about the gray axis, with the chroma scaled by `saturation`.
        gray_projection = np.full((3, 3), 1 / 3)
        cross_product = np.cross(np.eye(3), np.ones(3)) / 3**0.5
        self._color_matrix = gray_projection + saturation * (
            np.cos(hue_radians) * (np.eye(3) - gray_projection)
            + np.sin(hue_radians) * cross_product
        )
        gamma = np.exp(rng.uniform(-config.max_log_gamma, config.max_log_gamma))
        self._gamma_table = np.round(255 * np.linspace(0, 1, 256) ** gamma).astype(np.uint8)

    def iter_frames(self, seek_pts: int | None = None) -> Frames:
        """Yield the augmented frames, seeking to `seek_pts` as the original source does."""
        with closing(self._original.iter_frames(seek_pts)) as frames:
            for frame in frames:
                mirrored = cv2.flip(frame.to_bgr(self.size), 1)
                rgb = cv2.transform(mirrored, self._color_matrix[::-1])
                yield ArrayFrame(frame.pts, cv2.LUT(rgb, self._gamma_table))

    def transform_boxes(self, boxes: Array) -> Array:
        """Return the original's (N, 4) `boxes` in this source's pixel coordinates."""
        x1, y1, x2, y2 = (boxes * compute_box_scale(self._original.size, self.size)).T
        return np.column_stack([self.size[0] - x2, y1, self.size[0] - x1, y2])


def extract_excerpts(
    clip: LabeledClip, config: AugmentationConfig = DEFAULT_AUGMENTATION_CONFIG
) -> list[LabeledClip]:
    """Return short excerpts of `clip`, so that brief presence alone does not predict passer-by."""
    pts = clip.scan.pts
    radii_pts = np.divide(config.excerpt_seconds, 2 * clip.scan.seconds_per_pts)
    if np.ptp(pts) < 2 * radii_pts.sum():
        return []
    centers_pts = np.linspace(pts[0] + radii_pts[0], pts[-1] - radii_pts[-1], len(radii_pts))
    excerpts = (
        _trim_clip(clip, center - radius, center + radius)
        for center, radius in zip(centers_pts, radii_pts, strict=True)
    )
    return [excerpt for excerpt in excerpts if excerpt.people]


def _trim_clip(clip: LabeledClip, first_pts: float, last_pts: float) -> LabeledClip:
    def trim_track(track: FaceTrack) -> FaceTrack:
        in_range = (track.pts >= first_pts) & (track.pts <= last_pts)
        return replace(
            track,
            pts=track.pts[in_range],
            boxes=track.boxes[in_range],
            scores=track.scores[in_range],
            residual_flow=track.residual_flow[in_range],
        )

    people = [
        [track for track in map(trim_track, tracks) if track.scores.any()] for tracks in clip.people
    ]
    person_indexes = [index for index, tracks in enumerate(people) if tracks]
    scan = clip.scan
    in_range = (scan.pts >= first_pts) & (scan.pts <= last_pts)
    pts, cuts = scan.pts[in_range], scan.cuts
    if person_indexes:
        cuts = cuts[(cuts > pts[0]) & (cuts <= last_pts)]
    return replace(
        clip,
        scan=replace(
            scan, pts=pts, camera_motion=scan.camera_motion[in_range], cuts=cuts, tracks=[]
        ),
        people=[people[index] for index in person_indexes],
        labels=clip.labels[person_indexes],
        face_counts=clip.face_counts[person_indexes],
        augmented=True,
        track_labels=np.zeros(0, int),
    )
