"""`PersonCandidate`, the value that the analysis stages pass on until the plan is built."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blurguard.plan.schema import PersonReviewReason, Verdict, VerdictOrigin
from blurguard.tracking.cooccurrence import LinkedTracks
from blurguard.utils.geometry import Array, compute_box_sizes, simplify_path

BoxPath = tuple[Array, Array]  # (N,) pts and (N, 4) boxes in analysis pixels


@dataclass(frozen=True)
class SummaryConfig:
    """Tunables for the per-person values that a plan stores beside the boxes."""

    min_uncertain_probability: float = 0.2  # a hidden person above this is reported as uncertain
    roll_smoothing_radius_samples: int = 5
    roll_tolerance_degrees: float = 6  # of the path through the keyframes
    face_size_exponent: float = 0.15  # face quality is detection score * size ** exponent
    min_face_quality_fraction: float = 0.96  # of the person's highest face quality


DEFAULT_SUMMARY_CONFIG = SummaryConfig()


@dataclass(frozen=True, eq=False, slots=True)
class PersonCandidate:
    """One person's tracks and the decision about them. Compared and hashed by identity.

    `probability`, `verdict`, `by`, `name`, `reason` and `doubt` are the plan keys of those names.
    """

    tracks: LinkedTracks
    probability: float  # of being a subject
    verdict: Verdict
    by: VerdictOrigin = "model"
    name: str | None = None
    reason: str | None = None
    doubt: PersonReviewReason | None = None
    may_be_ordered_hidden: bool = False  # not ruled out as a match for some `--hide` reference
    is_name_matched_by_face: bool = False  # the reference `name` matched by face embedding
    extra_paths: Sequence[BoxPath] = ()  # boxes to redact where no face was detected

    @property
    def paths(self) -> list[BoxPath]:
        """The path of each track, followed by `extra_paths`."""
        return [*((track.pts, track.boxes) for track in self.tracks), *self.extra_paths]

    def is_uncertain(self, config: SummaryConfig = DEFAULT_SUMMARY_CONFIG) -> bool:
        """Return whether the classifier hid this person although they may be a subject."""
        return (
            self.by == "model"
            and self.verdict == "hide"
            and self.probability > config.min_uncertain_probability
        )

    def compute_roll_keyframes(
        self, config: SummaryConfig = DEFAULT_SUMMARY_CONFIG
    ) -> list[tuple[int, int]] | None:
        """Return sorted (pts, roll in degrees) keyframes, or None if the face is always upright.

        The angles are smoothed with a Hann window so that the mask does not jitter.
        """
        if all(track.roll_angles is None for track in self.tracks):
            return None
        radius = config.roll_smoothing_radius_samples
        keyframes: dict[int, int] = {}
        for track in self.tracks:
            angles = np.zeros(len(track.pts)) if track.roll_angles is None else track.roll_angles
            angles = np.unwrap(angles, period=360)
            smoothed = np.convolve(np.pad(angles, radius, "edge"), np.hanning(2 * radius + 1))
            smoothed = smoothed[2 * radius : -2 * radius, None] / radius
            tolerance = np.full(len(smoothed), config.roll_tolerance_degrees)
            for index in simplify_path(track.pts, smoothed, tolerance):
                keyframes[int(track.pts[index])] = round(float(smoothed[index, 0]))
        return sorted(keyframes.items())

    def find_best_face_pts(self, config: SummaryConfig = DEFAULT_SUMMARY_CONFIG) -> int | None:
        """Return the earliest pts of near-maximum face quality, or None without tracks.

        The earliest is chosen because an early frame is the cheapest to decode.
        """
        if not self.tracks:
            return None
        pts = np.concatenate([track.pts for track in self.tracks])
        quality = np.concatenate(
            [
                track.scores * compute_box_sizes(track.boxes) ** config.face_size_exponent
                for track in self.tracks
            ]
        )
        return int(pts[quality >= config.min_face_quality_fraction * quality.max()].min())
