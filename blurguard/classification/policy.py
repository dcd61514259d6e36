"""The hand-written rules around the classifier: logit clamps, verdicts and review reasons."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from blurguard.features.descriptor import YAW
from blurguard.plan.schema import PersonReviewReason
from blurguard.reid.candidate import PersonCandidate
from blurguard.tracking.cooccurrence import (
    LinkedTracks,
    TrackIntervalIndex,
    compute_median_face_size,
    get_pts_range,
)
from blurguard.tracking.scan import Scan
from blurguard.utils.geometry import Array, compute_box_sizes


@dataclass(frozen=True)
class PolicyConfig:
    """Thresholds of the rules in this module."""

    # Clamps. Both leave the person a close call.
    max_rejected_logit: float = -0.3
    min_posed_logit: float = 0.6

    # Appearances too brief to be evidence of a subject.
    min_seconds_without_context: float = 1.0  # for a person whom the context encoder missed
    min_shot_seconds: float = 0.4
    min_timelapse_fraction: float = 0.8

    # Posed groups in photos. An audience also faces one way, but its faces occlude one another
    # and shrink with distance.
    min_group_face_count: int = 4
    min_group_detection_score: float = 0.85
    max_group_size_ratio: float = 2  # the largest face over a face in the back row
    max_nearby_size_ratio: float = 3  # the largest face over a face that counts as nearby
    min_group_fraction: float = 0.8  # of the nearby faces
    min_group_mean_score: float = 0.91
    max_group_mean_yaw_face_sizes: float = 0.04  # yaw is the nose's offset from the face's axis
    max_member_yaw_face_sizes: float = 0.12

    # Isolated false positives. An isolated doubtful face is nearly always a hand or a leaf.
    min_isolated_human_probability: float = 0.75
    min_neighbor_human_probability: float = 0.95
    neighbor_radius_seconds: float = 4.0

    # Review reasons. Margins are logit distances from the threshold.
    min_review_human_probability: float = 0.6
    close_keep_margin_logit: float = 1.0
    close_hide_margin_logit: float = 0.7
    min_prominent_size_fraction: float = 0.05  # of the square root of the frame's area
    min_prominent_seconds: float = 1.5

    # Where this many faces were barely detected, others were probably missed.
    min_low_confidence_tracks: int = 10
    low_confidence_score: float = 0.7  # such a track's best detection score is below this
    min_low_confidence_human_probability: float = 0.5
    min_identifiable_face_px: float = 18


DEFAULT_POLICY_CONFIG = PolicyConfig()


def clamp_logits(
    logits: Array,
    people: list[LinkedTracks],
    scan: Scan,
    fixed_labels: Array,
    is_rejected_by_crf: Array,
    config: PolicyConfig = DEFAULT_POLICY_CONFIG,
) -> Array:
    """Return the (N,) `logits` of `people`, clamped where a rule overrides the classifier.

    In a photo, members of a posed group are raised unless their entry in `fixed_labels` is -1.
    In a video, brief appearances and the people marked in `is_rejected_by_crf` are lowered.
    """
    if scan.frame_count == 1:
        # The CRF has little evidence in a photo, and mistakes a posed group for a crowd.
        is_posed = detect_posed_group(people, config) & (fixed_labels >= 0)
        return np.where(is_posed, np.maximum(logits, config.min_posed_logit), logits)
    is_brief = [_is_too_brief(tracks, scan, config) for tracks in people]
    is_rejected = np.logical_or(is_brief, is_rejected_by_crf)
    return np.where(is_rejected, np.minimum(logits, config.max_rejected_logit), logits)


def _is_too_brief(tracks: LinkedTracks, scan: Scan, config: PolicyConfig) -> bool:
    """Return whether the network would mistake a few frames of `tracks` for a long appearance.

    That happens between context encoder calls, in a very short shot, and in a timelapse.
    """
    first_pts, last_pts = get_pts_range(tracks)
    lacks_context = all(track.context_features is None for track in tracks)
    visible_seconds = (last_pts - first_pts) * scan.seconds_per_pts
    if (
        scan.inference_count
        and lacks_context
        and visible_seconds < config.min_seconds_without_context
    ):
        return True
    shot_bounds = scan.shots.get_bounds(first_pts)
    if len(scan.cuts) and np.ptp(shot_bounds) * scan.seconds_per_pts < config.min_shot_seconds:
        return True
    for timelapse_range in scan.timelapse_ranges:
        start_pts, end_pts = np.clip(timelapse_range, *shot_bounds)
        if start_pts <= first_pts and last_pts <= end_pts:
            return bool(
                last_pts - first_pts < config.min_timelapse_fraction * (end_pts - start_pts)
            )
    return False


def detect_posed_group(
    people: list[LinkedTracks], config: PolicyConfig = DEFAULT_POLICY_CONFIG
) -> Array:
    """Return an (N,) mask of a photo's `people` who stand in one group and face the camera.

    This is a rule because large groups are too rare in the labeled photos to be learned.
    """
    faces = (tracks[0] for tracks in people)
    sizes, scores, yaws = np.reshape(
        [
            (compute_box_sizes(face.boxes[0]), face.scores[0], face.attributes[0, YAW])
            for face in faces
        ],
        (-1, 3),
    ).T
    is_confident = scores > config.min_group_detection_score
    max_size = sizes[is_confident].max(initial=0)
    in_group = (sizes > max_size / config.max_group_size_ratio) & is_confident
    nearby_count = (sizes > max_size / config.max_nearby_size_ratio).sum()
    if in_group.sum() < max(config.min_group_face_count, config.min_group_fraction * nearby_count):
        return np.zeros(len(people), bool)
    is_posed = (
        yaws[in_group].mean() < config.max_group_mean_yaw_face_sizes
        and scores[in_group].mean() > config.min_group_mean_score
    )
    return np.asarray(in_group & (yaws < config.max_member_yaw_face_sizes) & is_posed)


def assign_verdicts(
    people: list[LinkedTracks], probabilities: Array, keep_above: float, hide_everyone: bool = False
) -> list[PersonCandidate]:
    """Return a candidate for each of `people`, kept if its probability exceeds `keep_above`.

    `probabilities` is (N,). With `hide_everyone`, every verdict is "hide".
    """
    return [
        PersonCandidate(tracks, probability, "hide", by="everyone")
        if hide_everyone
        else PersonCandidate(tracks, probability, "keep" if probability > keep_above else "hide")
        for tracks, probability in zip(people, probabilities.tolist(), strict=True)
    ]


def drop_isolated_false_positives(
    people: list[PersonCandidate],
    seconds_per_pts: float,
    config: PolicyConfig = DEFAULT_POLICY_CONFIG,
) -> list[PersonCandidate]:
    """Return `people` without the doubtful faces, except hidden ones near a confident passer-by.

    Anyone to whom `--everyone`, `--keep` or `--hide` may apply is retained.
    """
    passer_by_tracks = (
        [track]
        for person in people
        for track in person.tracks
        if person.verdict == "hide"
        and track.human_probability > config.min_neighbor_human_probability
    )
    radius_pts = config.neighbor_radius_seconds / seconds_per_pts
    passer_by_index = TrackIntervalIndex(passer_by_tracks, radius_pts)

    def should_retain(person: PersonCandidate) -> bool:
        if person.by != "model" or person.may_be_ordered_hidden:
            return True
        human_probability = max((track.human_probability for track in person.tracks), default=1)
        if human_probability > config.min_isolated_human_probability:
            return True
        return person.verdict == "hide" and bool(passer_by_index.find_overlapping(person.tracks))

    return list(filter(should_retain, people))


def assign_review_reasons(
    people: list[PersonCandidate],
    scan: Scan,
    is_out_of_distribution: Callable[[LinkedTracks], bool],
    keep_above: float,
    config: PolicyConfig = DEFAULT_POLICY_CONFIG,
) -> list[PersonCandidate]:
    """Return `people` with `doubt` set on those whom a user should review.

    `keep_above` is the threshold that gave the verdicts, and `is_out_of_distribution` tells
    whether a person's tracks are unlike the classifier's training data.
    """

    def choose_reason(person: PersonCandidate) -> PersonReviewReason | None:
        if person.by != "model":
            return None
        human_probability = max(track.human_probability for track in person.tracks)
        if human_probability < config.min_review_human_probability:
            return None
        margin = _to_logit(person.probability) - _to_logit(keep_above)
        if person.verdict == "hide":
            is_close = margin > -config.close_hide_margin_logit
            return "close hide" if is_close and _is_prominent(person.tracks, scan, config) else None
        if margin < config.close_keep_margin_logit:
            return "close keep"
        if scan.is_rotated or scan.is_panorama or is_out_of_distribution(person.tracks):
            return "unfamiliar scene"
        return None

    flagged = [replace(person, doubt=choose_reason(person) or person.doubt) for person in people]
    return _mark_low_confidence_crowd(flagged, config)


def _mark_low_confidence_crowd(
    people: list[PersonCandidate], config: PolicyConfig
) -> list[PersonCandidate]:
    """Return `people` with one review reason, on the largest face, if many were barely detected."""
    track_counts = {
        person: count
        for person in people
        if person.verdict == "hide"
        and not person.doubt
        and (count := _count_low_confidence_tracks(person.tracks, config))
    }
    if sum(track_counts.values()) < config.min_low_confidence_tracks:
        return people
    largest = max(track_counts, key=lambda person: compute_median_face_size(person.tracks))
    return [
        replace(person, doubt="faint crowd") if person is largest else person for person in people
    ]


def _count_low_confidence_tracks(tracks: LinkedTracks, config: PolicyConfig) -> int:
    """Count the `tracks` that were barely detected although they are large enough to identify."""
    return sum(
        track.scores.max() < config.low_confidence_score
        and track.human_probability > config.min_low_confidence_human_probability
        and compute_median_face_size([track]) >= config.min_identifiable_face_px
        for track in tracks
    )


def _to_logit(probability: float) -> float:
    probability = min(max(probability, 1e-9), 1 - 1e-9)
    return float(np.log(probability / (1 - probability)))


def _is_prominent(tracks: LinkedTracks, scan: Scan, config: PolicyConfig) -> bool:
    visible_seconds = sum(int(np.ptp(track.pts)) for track in tracks) * scan.seconds_per_pts
    min_seconds = min(config.min_prominent_seconds, np.ptp(scan.pts) * scan.seconds_per_pts / 2)
    min_size_px = config.min_prominent_size_fraction * np.sqrt(np.prod(scan.size))
    return bool(visible_seconds >= min_seconds and compute_median_face_size(tracks) > min_size_px)
