"""Matches a known person's reference gallery against the people of one video.

The unit of matching is the run: a contiguous part of one person's linked tracks. Linking sometimes
joins two people across a gap, so a match or an exclusion is decided per run, and a link counts as
evidence only. Scores are logits.
"""

from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from blurguard.features.dinov2 import Dinov2Encoder
from blurguard.features.embedding import FaceEmbedder
from blurguard.recognition.gallery import DEFAULT_GALLERY_CONFIG, AppearanceGallery, GalleryConfig
from blurguard.reid.linking import sort_tracks
from blurguard.reid.similarity import (
    DEFAULT_SIMILARITY_CONFIG,
    Appearance,
    SimilarityConfig,
    compute_similarity,
)
from blurguard.tracking.cooccurrence import LinkedTracks, TrackIntervalIndex, is_distinct_pair
from blurguard.tracking.scan import Scan


class Threshold(NamedTuple):
    min_logit: float
    min_margin_logit: float  # over co-occurring runs, and over similar runs already excluded


class MatchThresholds(NamedTuple):
    min_initial_logit: float  # for the first match, against the reference alone
    unlinked: Threshold  # for further matches, once this video has shown the person
    linked: Threshold  # likewise, for a run that is linked to a matched run
    accepts_cooccurring_faces: bool  # whether two faces on screen together may both match


# A false match uncovers that person. With a lower initial threshold, someone who accompanies an
# absent person passes for them.
_KEEP_THRESHOLDS = MatchThresholds(
    min_initial_logit=1.5,
    unlinked=Threshold(min_logit=-0.5, min_margin_logit=0.8),
    linked=Threshold(min_logit=-2.5, min_margin_logit=0.5),
    accepts_cooccurring_faces=False,
)
# A false match uncovers the people beside it, so the margin decides and a link earns nothing.
_HIDE_THRESHOLDS = MatchThresholds(
    min_initial_logit=0.0,
    unlinked=Threshold(min_logit=-0.5, min_margin_logit=1.5),
    linked=Threshold(min_logit=-0.5, min_margin_logit=1.5),
    accepts_cooccurring_faces=True,
)


@dataclass(frozen=True)
class ReferenceMatchingConfig:
    """Tunables of `TrackRuns`, `match_keep_reference` and `match_hide_reference`."""

    keep: MatchThresholds = _KEEP_THRESHOLDS
    hide: MatchThresholds = _HIDE_THRESHOLDS
    max_run_gap_seconds: float = 0.8  # in a longer gap, two people can swap positions
    min_initial_margin_logit: float = 1.5  # of the first match over co-occurring runs
    max_rounds: int = 4  # of extending the gallery with the matches and matching again
    max_added_templates: int = 48
    track_similarity_weight: float = 0.2  # of the similarity between two runs of this video
    max_compared_runs: int = 12  # of the matched runs, for that similarity
    nearest_excluded_count: int = 3  # excluded runs nearest by color, which are compared in full
    # Exclusion by face needs this many mismatching faces, if the run has so many templates, and a
    # score below the limit.
    min_mismatched_face_count: int = 2
    max_face_exclusion_logit: float = -1.5
    # Exclusion by appearance needs a score below the limit, or a better match to an excluded run.
    max_appearance_exclusion_logit: float = -4.0
    min_other_person_logit: float = -2.0
    min_other_person_margin_logit: float = 2.0
    gallery: GalleryConfig = DEFAULT_GALLERY_CONFIG
    similarity: SimilarityConfig = DEFAULT_SIMILARITY_CONFIG


DEFAULT_REFERENCE_MATCHING_CONFIG = ReferenceMatchingConfig()


class TrackRuns:
    """The runs of `people`, indexed consecutively in the order of `people`."""

    def __init__(
        self,
        people: list[LinkedTracks],
        scan: Scan,
        context_encoder: Dinov2Encoder | None,
        config: ReferenceMatchingConfig = DEFAULT_REFERENCE_MATCHING_CONFIG,
    ) -> None:
        self.tracks: list[LinkedTracks] = []  # by run
        self.person_indexes: list[int] = []  # by run
        self.runs_by_person: list[range] = []
        for person_index, tracks in enumerate(people):
            runs = _split_into_runs(tracks, scan.seconds_per_pts, config.max_run_gap_seconds)
            self.runs_by_person.append(range(len(self.tracks), len(self.tracks) + len(runs)))
            self.tracks += runs
            self.person_indexes += [person_index] * len(runs)
        self.galleries = {  # by run, for the runs that have templates
            run: AppearanceGallery(templates, context_encoder, config.gallery)
            for run, tracks in enumerate(self.tracks)
            if (templates := [template for track in tracks for template in track.observations])
        }
        self._scan, self._similarity_config = scan, config.similarity
        self._interval_index = TrackIntervalIndex(self.tracks)
        self._cooccurring_cache: dict[int, frozenset[int]] = {}
        self._appearance_cache: dict[int, Appearance] = {}

    def get_shot_index(self, run: int) -> int:
        """Return the index of the shot in which `run` starts."""
        return self._scan.get_shot_index(self.tracks[run][0])

    def find_linked(self, runs: Iterable[int]) -> set[int]:
        """Return `runs` together with every other run of the same people."""
        return {linked for run in runs for linked in self.runs_by_person[self.person_indexes[run]]}

    def find_cooccurring(self, run: int) -> frozenset[int]:
        """Return the runs of other people whose faces are detected at the same time as `run`."""
        if run not in self._cooccurring_cache:
            self._cooccurring_cache[run] = frozenset(
                other
                for other in self._interval_index.find_overlapping(self.tracks[run])
                if self.person_indexes[other] != self.person_indexes[run]
                and is_distinct_pair(self.tracks[run], self.tracks[other])
            )
        return self._cooccurring_cache[run]

    def compare(self, first_run: int, second_run: int, face_embedder: FaceEmbedder | None) -> float:
        """Return the similarity logit of `first_run` and `second_run`."""
        cache, config = self._appearance_cache, self._similarity_config
        for run in {first_run, second_run} - cache.keys():
            cache[run] = Appearance.from_tracks(self.tracks[run], self._scan, config)
        return compute_similarity(cache[first_run], cache[second_run], face_embedder, config)


def _split_into_runs(
    tracks: LinkedTracks, seconds_per_pts: float, max_gap_seconds: float
) -> list[LinkedTracks]:
    runs: list[LinkedTracks] = []
    run_end_pts = 0
    for track in sorted(tracks, key=lambda track: int(track.pts[track.detected_index_range[0]])):
        first_pts, last_pts = track.pts[list(track.detected_index_range)].tolist()
        if not runs or (first_pts - run_end_pts) * seconds_per_pts > max_gap_seconds:
            runs.append([])
            run_end_pts = last_pts
        runs[-1].append(track)
        run_end_pts = max(run_end_pts, last_pts)
    return list(map(sort_tracks, runs))


@dataclass(frozen=True)
class MatchResult:
    """The runs that are one known person, and the runs that are not."""

    gallery: AppearanceGallery  # the reference, extended with templates of the matched runs
    matched_runs: frozenset[int]
    excluded_runs: frozenset[int]
    is_matched_by_face: bool

    def is_resolved(self, run: int) -> bool:
        """Return whether `run` is either matched or excluded."""
        return run in self.matched_runs or run in self.excluded_runs


def match_keep_reference(
    reference: AppearanceGallery,
    runs: TrackRuns,
    face_embedder: FaceEmbedder | None,
    config: ReferenceMatchingConfig = DEFAULT_REFERENCE_MATCHING_CONFIG,
) -> MatchResult:
    """Return which of `runs` are the person in the `--keep` gallery `reference`."""
    matcher = _ReferenceMatcher(reference, runs, face_embedder, config)
    matcher.find_matches(config.keep)
    return matcher.build_result()


def match_hide_reference(
    reference: AppearanceGallery,
    runs: TrackRuns,
    subject_runs: Iterable[int],
    face_embedder: FaceEmbedder | None,
    config: ReferenceMatchingConfig = DEFAULT_REFERENCE_MATCHING_CONFIG,
) -> MatchResult:
    """Return which of `runs` are the person in the `--hide` gallery `reference`, and which are not.

    Any run can be excluded by its face. Only `subject_runs`, which the classifier would keep, can
    also be excluded by their appearance.
    """
    matcher = _ReferenceMatcher(reference, runs, face_embedder, config)
    matcher.find_matches(config.hide)
    matcher.reject_by_face()
    matcher.reject_by_appearance(subject_runs)
    return matcher.build_result()


class _ReferenceMatcher:
    """The working state of matching one reference."""

    def __init__(
        self,
        reference: AppearanceGallery,
        runs: TrackRuns,
        face_embedder: FaceEmbedder | None,
        config: ReferenceMatchingConfig,
    ) -> None:
        self._reference, self._gallery = reference, reference
        self._runs, self._probes = runs, runs.galleries
        self._face_embedder, self._config = face_embedder, config
        self._matched: set[int] = set()
        self._excluded: set[int] = set()
        self._is_matched_by_face = False
        self._score_cache: dict[int, float] = {}  # by run, against `_gallery`

    def build_result(self) -> MatchResult:
        matched, excluded = frozenset(self._matched), frozenset(self._excluded)
        return MatchResult(self._gallery, matched, excluded, self._is_matched_by_face)

    def find_matches(self, thresholds: MatchThresholds) -> None:
        self._match_faces(thresholds.accepts_cooccurring_faces)
        if not self._matched:
            self._match_initial_run(thresholds.min_initial_logit)
        for _ in range(self._config.max_rounds if self._matched else 0):
            previous_count = len(self._matched)
            self._extend_gallery()
            self._match_further_runs(thresholds)
            if len(self._matched) == previous_count:
                break
        self._excluded -= self._matched

    def reject_by_face(self) -> None:
        """A turned or lowered face can fail to match, so the clothes must differ as well."""
        for run in self._probes.keys() - self._runs.find_linked(self._matched) - self._excluded:
            probe = self._probes[run]
            min_face_count = min(self._config.min_mismatched_face_count, len(probe.templates))
            if (
                len(probe.embeddings) >= min_face_count
                and self._has_different_face(run)
                and self._score(run) < self._config.max_face_exclusion_logit
            ):
                self._excluded.add(run)

    def reject_by_appearance(self, candidate_runs: Iterable[int]) -> None:
        """Exclude runs that are unlike the matched runs, or more like an excluded person."""
        if not self._matched:
            return
        config, runs = self._config, self._runs
        known_others = frozenset(self._excluded)
        linked_to_others = runs.find_linked(known_others)
        matched_shots = set(map(runs.get_shot_index, self._matched))
        probed_runs = self._probes.keys() & candidate_runs
        better_matches: dict[int, set[int]] = {}  # by run: the people whom it resembles more
        for run in probed_runs - runs.find_linked(self._matched) - known_others:
            score = self._score(run)
            # In another shot the lighting and the angle differ, so a low score proves little.
            shares_shot = runs.get_shot_index(run) in matched_shots
            if shares_shot and score < config.max_appearance_exclusion_logit:
                self._excluded.add(run)
                continue
            min_other_score = max(
                score + config.min_other_person_margin_logit,
                -np.inf if run in linked_to_others else config.min_other_person_logit,
            )
            better_matches[run] = {
                runs.person_indexes[other]
                for other, other_score in self._score_nearest_others(run, known_others).items()
                if other_score > min_other_score
            }
        for run, people in better_matches.items():
            # Two runs on screen together cannot both be the same other person.
            competing_matches = map(better_matches.get, runs.find_cooccurring(run))
            if people and not (len(people) == 1 and people in competing_matches):
                self._excluded.add(run)

    def _match_faces(self, accepts_cooccurring: bool) -> None:
        """Accept the most similar face first, because two co-occurring faces may both pass."""
        cosines = {
            run: self._gallery.compute_face_similarity(probe)
            for run, probe in self._probes.items()
            if self._gallery.match_faces(probe, self._face_embedder)
        }
        for run in sorted(cosines, key=lambda run: -cosines[run]):
            if accepts_cooccurring or run not in self._excluded:
                self._accept(run)
        self._is_matched_by_face = bool(self._matched)

    def _match_initial_run(self, min_score: float) -> None:
        """Accept one run at most. The rest are compared with that run's appearance in the video."""
        for run in self._rank_unresolved_runs(min_score):
            margin = self._score(run) - self._score_best_competitor(run)
            if margin >= self._config.min_initial_margin_logit:
                self._accept(run)
                break

    def _match_further_runs(self, thresholds: MatchThresholds) -> None:
        linked_runs = self._runs.find_linked(self._matched)
        for run in self._rank_unresolved_runs(thresholds.linked.min_logit):
            threshold = thresholds.linked if run in linked_runs else thresholds.unlinked
            score = self._score(run)
            max_competing_score = score - threshold.min_margin_logit
            if (
                score >= threshold.min_logit
                and run not in self._excluded
                and self._score_best_competitor(run) <= max_competing_score
                and all(
                    other_score <= max_competing_score
                    for other_score in self._score_nearest_others(run, self._excluded).values()
                )
            ):
                self._accept(run)

    def _accept(self, run: int) -> None:
        self._matched.add(run)
        self._excluded |= self._runs.find_cooccurring(run)

    def _extend_gallery(self) -> None:
        templates = [
            template
            for run in sorted(self._matched & self._probes.keys())
            for template in self._probes[run].templates
        ]
        stride = len(templates) // self._config.max_added_templates + 1
        self._gallery, self._score_cache = self._reference.copy_with(templates[::stride]), {}

    def _rank_unresolved_runs(self, min_score: float) -> list[int]:
        unresolved_runs = sorted(self._probes.keys() - self._matched - self._excluded)
        eligible_runs = (
            run
            for run in unresolved_runs
            if not self._has_different_face(run) and self._score(run) >= min_score
        )
        return sorted(eligible_runs, key=lambda run: -self._score(run))

    def _has_different_face(self, run: int) -> bool:
        return self._gallery.match_faces(self._probes[run], self._face_embedder) is False

    def _score(self, run: int) -> float:
        """Return the logit that `run` is the known person."""
        if run not in self._probes:
            return -np.inf
        if run not in self._score_cache:
            nearest_matches = sorted(self._matched, key=lambda matched: abs(matched - run))
            similarities = (
                self._runs.compare(run, matched, self._face_embedder)
                for matched in nearest_matches[: self._config.max_compared_runs]
            )
            track_term = self._config.track_similarity_weight * max(similarities, default=0)
            gallery_term = self._gallery.compute_match_score(self._probes[run])
            self._score_cache[run] = gallery_term + track_term
        return self._score_cache[run]

    def _score_best_competitor(self, run: int) -> float:
        competitors = self._runs.find_cooccurring(run) - self._excluded
        return max(map(self._score, competitors), default=-np.inf)

    def _score_nearest_others(self, run: int, other_runs: Set[int]) -> dict[int, float]:
        """Return the score of `run` against the nearest `other_runs` that do not co-occur."""
        probes, weight = self._probes, self._config.track_similarity_weight
        candidates = sorted(probes.keys() & (other_runs - self._runs.find_cooccurring(run)))
        candidates.sort(key=lambda other: probes[other].compute_color_distances(probes[run]).min())
        return {
            other: probes[other].compute_match_score(probes[run])
            + weight * self._runs.compare(run, other, self._face_embedder)
            for other in candidates[: self._config.nearest_excluded_count]
        }
