"""Identity merging across cuts and long absences, and interpolation across short gaps."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from blurguard.features.embedding import FaceEmbedder
from blurguard.reid.candidate import BoxPath, PersonCandidate
from blurguard.reid.linking import DisjointSet, sort_tracks
from blurguard.reid.similarity import (
    DEFAULT_SIMILARITY_CONFIG,
    Appearance,
    SimilarityConfig,
    compute_similarity,
)
from blurguard.tracking.cooccurrence import LinkedTracks, get_pts_range, is_cooccurring
from blurguard.tracking.scan import Scan
from blurguard.utils.geometry import compute_box_sizes, compute_centers, compute_norms


@dataclass(frozen=True)
class IdentityConfig:
    """Tunables of `merge_identities` and `interpolate_gaps`. Logits are similarity logits."""

    # Merging two confident subjects changes no verdict, and a subject usually returns.
    min_subject_pair_logit: float = -2.2
    min_confident_subject_probability: float = 0.55
    min_same_verdict_logit: float = 0.5
    # Merging a hidden person into a subject uncovers them, so it needs all three of these.
    min_uncover_logit: float = 1.5
    min_uncover_margin_logit: float = 1.0  # over everyone on screen with that subject
    min_uncover_probability: float = 0.25
    min_compared_probability: float = 0.04  # people below this are a crowd, and stay separate
    max_recent_people: int = 40  # per verdict, with whom each new person is compared
    max_interpolated_gap_seconds: float = 2.0
    max_interpolated_gap_face_sizes: float = 5
    similarity: SimilarityConfig = DEFAULT_SIMILARITY_CONFIG


DEFAULT_IDENTITY_CONFIG = IdentityConfig()


class _Pair(NamedTuple):
    similarity: float
    earlier: PersonCandidate
    later: PersonCandidate


# For each person, the similarity to everyone with whom they were compared.
_Similarities = dict[PersonCandidate, list[tuple[float, PersonCandidate]]]


def merge_identities(
    people: list[PersonCandidate],
    scan: Scan,
    face_embedder: FaceEmbedder | None = None,
    config: IdentityConfig = DEFAULT_IDENTITY_CONFIG,
) -> list[PersonCandidate]:
    """Return `people` with each identity merged into one candidate, sorted by time on screen.

    The most similar pairs merge first, and people who are on screen together never do. A merged
    candidate takes the decision of its most probable member. `face_embedder` enables the
    comparison of face embeddings.
    """
    # People who cannot be merged are still compared, as competing candidates. Otherwise naming
    # someone would uncover a person who resembles them.
    compared = [person for person in people if person.probability > config.min_compared_probability]
    pairs = _score_pairs(compared, scan, face_embedder, config)
    similarities: _Similarities = {person: [] for person in compared}
    for similarity, earlier, later in pairs:
        similarities[earlier].append((similarity, later))
        similarities[later].append((similarity, earlier))

    groups = DisjointSet(filter(_can_merge, compared))
    for pair in sorted(pairs, key=lambda pair: -pair.similarity):
        if pair.similarity < config.min_subject_pair_logit:
            continue
        if pair.earlier not in groups or pair.later not in groups:
            continue
        earlier_group, later_group = map(groups.get_subset, (pair.earlier, pair.later))
        if (
            earlier_group is not later_group
            and _is_similar_enough(pair, earlier_group, later_group, similarities, config)
            and not is_cooccurring(_collect_tracks(earlier_group), _collect_tracks(later_group))
        ):
            groups.merge(pair.earlier, pair.later)
    merged = [
        replace(max(group, key=lambda person: person.probability), tracks=_collect_tracks(group))
        for group in groups.list_subsets()
    ]
    unmerged = [person for person in people if person not in groups]
    return sorted(merged + unmerged, key=lambda person: get_pts_range(person.tracks))


def _can_merge(person: PersonCandidate) -> bool:
    return person.by in ("model", "everyone") and not person.may_be_ordered_hidden


def _score_pairs(
    people: list[PersonCandidate],
    scan: Scan,
    face_embedder: FaceEmbedder | None,
    config: IdentityConfig,
) -> list[_Pair]:
    """Return each person paired with the most recent people before them."""
    appearances = {
        person: Appearance.from_tracks(person.tracks, scan, config.similarity) for person in people
    }
    # One queue per verdict, so that a crowd does not evict the subjects.
    recent_people = {
        verdict: deque[PersonCandidate](maxlen=config.max_recent_people)
        for verdict in ("keep", "hide")
    }
    pairs = []
    for later in people:
        for earlier in (*recent_people["keep"], *recent_people["hide"]):
            similarity = compute_similarity(
                appearances[earlier], appearances[later], face_embedder, config.similarity
            )
            pairs.append(_Pair(similarity, earlier, later))
        recent_people[later.verdict].append(later)
    return pairs


def _is_similar_enough(
    pair: _Pair,
    earlier_group: list[PersonCandidate],
    later_group: list[PersonCandidate],
    similarities: _Similarities,
    config: IdentityConfig,
) -> bool:
    """Return whether `pair` passes the threshold for what merging its two groups would change."""
    similarity, earlier, later = pair
    if _has_subject(earlier_group) == _has_subject(later_group):
        min_probability = min(earlier.probability, later.probability)
        are_confident_subjects = min_probability > config.min_confident_subject_probability
        if are_confident_subjects and not _is_tracker_split(earlier, later):
            return similarity > config.min_subject_pair_logit
        return similarity > config.min_same_verdict_logit
    if _has_subject(earlier_group):
        subject, hidden_person, hidden_group = earlier, later, later_group
    else:
        subject, hidden_person, hidden_group = later, earlier, earlier_group
    if similarity < config.min_uncover_logit or subject.verdict != "keep":
        return False
    if min(person.probability for person in hidden_group) <= config.min_uncover_probability:
        return False
    # A person in uniform is equally similar to whoever stands beside the subject.
    competing_similarities = (
        competing_similarity
        for competing_similarity, competitor in similarities[hidden_person]
        if competitor is not subject and is_cooccurring(competitor.tracks, subject.tracks)
    )
    best_competing_similarity = max(competing_similarities, default=-np.inf)
    return similarity > best_competing_similarity + config.min_uncover_margin_logit


def _is_tracker_split(earlier: PersonCandidate, later: PersonCandidate) -> bool:
    """Return whether the tracker split one track between the two, at an identity switch."""
    return any(track.pts[-1] == later.tracks[0].pts[0] for track in earlier.tracks)


def _has_subject(group: list[PersonCandidate]) -> bool:
    return any(person.verdict == "keep" for person in group)


def _collect_tracks(group: list[PersonCandidate]) -> LinkedTracks:
    return sort_tracks(track for person in group for track in person.tracks)


def interpolate_gaps(
    tracks: LinkedTracks, scan: Scan, config: IdentityConfig = DEFAULT_IDENTITY_CONFIG
) -> Iterator[BoxPath]:
    """Yield a two-point path across each short gap in one person's `tracks`.

    The face may still be visible there. No path crosses a cut or starts in a timelapse of `scan`.
    """
    previous = tracks[0]  # the track that ends last so far
    for track in tracks[1:]:
        pts = np.array([previous.pts[-1], track.pts[0]])
        boxes = np.array([previous.boxes[-1], track.boxes[0]])
        gap_seconds = np.diff(pts)[0] * scan.seconds_per_pts
        distance_px = compute_norms(np.diff(compute_centers(boxes), axis=0))[0]
        max_distance_px = config.max_interpolated_gap_face_sizes * compute_box_sizes(boxes).mean()
        if (
            0 < gap_seconds <= config.max_interpolated_gap_seconds
            and distance_px < max_distance_px
            and not scan.is_timelapse_at(pts[0])
            and scan.get_shot_index(previous) == scan.get_shot_index(track)
        ):
            yield pts, boxes
        if track.pts[-1] > previous.pts[-1]:
            previous = track
