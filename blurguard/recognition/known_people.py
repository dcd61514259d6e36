"""Applies the `--keep` and `--hide` references to an analysis."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from blurguard.detection.detector import FaceDetector
from blurguard.features.dinov2 import Dinov2Encoder
from blurguard.features.embedding import SFACE, FaceEmbedder
from blurguard.media.frame import MediaSource
from blurguard.plan.plan import Plan
from blurguard.recognition.actor_tracking import (
    DEFAULT_ACTOR_TRACKING_CONFIG,
    ActorTrackingConfig,
    TrackingTarget,
    track_actors,
)
from blurguard.recognition.enrollment import (
    DEFAULT_ENROLLMENT_CONFIG,
    EnrollmentConfig,
    list_reference_files,
    load_reference_crops,
)
from blurguard.recognition.gallery import (
    AppearanceGallery,
    TemplateCollector,
    augment_crop,
    build_template,
)
from blurguard.recognition.matching import (
    DEFAULT_REFERENCE_MATCHING_CONFIG,
    MatchResult,
    ReferenceMatchingConfig,
    TrackRuns,
    match_hide_reference,
    match_keep_reference,
)
from blurguard.reid.candidate import PersonCandidate
from blurguard.reid.linking import sort_tracks
from blurguard.settings import PathLike
from blurguard.tracking.config import ModelBundle
from blurguard.tracking.cooccurrence import LinkedTracks
from blurguard.tracking.scan import Scan
from blurguard.utils.filesystem import hash_file
from blurguard.utils.geometry import Array
from blurguard.utils.text import format_time_ranges

logger = logging.getLogger(__name__)

NO_FACE_EMBEDDER_NOTICE = (
    "matching is by clothes and hair alone, as SFace is missing: " + SFACE.download_instructions
)
UNRESOLVED_REASON_PREFIX = "not shown to be someone other than "


@dataclass(frozen=True)
class RecognitionConfig:
    """The configs of every recognition step."""

    enrollment: EnrollmentConfig = DEFAULT_ENROLLMENT_CONFIG
    matching: ReferenceMatchingConfig = DEFAULT_REFERENCE_MATCHING_CONFIG
    actor_tracking: ActorTrackingConfig = DEFAULT_ACTOR_TRACKING_CONFIG
    max_notice_time_ranges: int = 6


DEFAULT_RECOGNITION_CONFIG = RecognitionConfig()


@dataclass(frozen=True, eq=False)
class KnownPerson:
    """One `--keep` or `--hide` reference. Compared and hashed by identity."""

    name: str
    must_hide: bool
    gallery: AppearanceGallery


@dataclass(frozen=True)
class Recognition:
    """The matches of every known person among the N people of one video."""

    runs: TrackRuns
    matches: dict[KnownPerson, MatchResult]  # `--hide` references come last, and so take precedence
    fixed_labels: Array  # (N,) labels to clamp in the CRF: 1 for a subject, 0 for free

    @property
    def hide_matches(self) -> dict[KnownPerson, MatchResult]:
        """The entries of `matches` for `--hide` references."""
        return {known: match for known, match in self.matches.items() if known.must_hide}

    def apply(self, people: list[PersonCandidate]) -> list[PersonCandidate]:
        """Return `people` with the names and verdicts that the matches imply.

        `people` are in the order given to `KnownPeople.recognize`. Each known person becomes one
        candidate per verdict. A subject who may be a `--hide` person is hidden.
        """
        known_by_run: dict[int, KnownPerson] = {}
        for known, match in self.matches.items():
            # A run that is only linked to a match is too doubtful to uncover, but not to hide.
            runs = (
                self.runs.find_linked(match.matched_runs) if known.must_hide else match.matched_runs
            )
            known_by_run |= dict.fromkeys(runs, known)
        return _merge_by_name(
            [
                candidate
                for person, person_runs in zip(people, self.runs.runs_by_person, strict=True)
                for candidate in _split_by_identity(person, person_runs, known_by_run, self)
            ]
        )


class KnownPeople:
    """The loaded `keep` and `hide` references. No method changes the instance."""

    def __init__(
        self,
        keep: Sequence[PathLike],
        hide: Sequence[PathLike],
        models: ModelBundle,
        config: RecognitionConfig = DEFAULT_RECOGNITION_CONFIG,
    ) -> None:
        self._face_embedder, self._context_encoder = models.face_embedder, models.context_encoder
        self._config = config
        names = _assign_names({*keep, *hide})
        hashes = {
            reference: tuple(map(hash_file, list_reference_files(reference))) for reference in names
        }
        gallery_models = models.face_detector, models.face_embedder, models.context_encoder
        self._people = [
            KnownPerson(
                names[reference],
                must_hide,
                _load_gallery(os.fspath(reference), hashes[reference], *gallery_models, config),
            )
            for must_hide, references in ((False, keep), (True, hide))
            for reference in dict.fromkeys(references)
        ]
        descriptors = np.concatenate([known.gallery.color_descriptors for known in self._people])
        self.observer = TemplateCollector(self._face_embedder, descriptors, config.matching.gallery)
        self.hidden_names = [known.name for known in self._people if known.must_hide]
        self.cache_key = (
            [[hashes[reference] for reference in references] for references in (keep, hide)],
            [known.name for known in self._people],
            bool(self._face_embedder),
        )

    def recognize(self, people: list[LinkedTracks], scan: Scan, is_subject: Array) -> Recognition:
        """Return the matches of the references among the N `people` of `scan`.

        The (N,) mask `is_subject` tells whom the classifier keeps without the references. A child
        who must be hidden is often the subject of the video, and labeling them a passer-by would
        hide their family too. So their label is fixed, as a subject, only if the mask has them.
        """
        config, face_embedder = self._config.matching, self._face_embedder
        runs = TrackRuns(people, scan, self._context_encoder, config)
        matches, fixed_labels = {}, np.zeros(len(people))
        for known in self._people:
            if known.must_hide:
                subject_runs = np.flatnonzero(is_subject[runs.person_indexes]).tolist()
                match = match_hide_reference(
                    known.gallery, runs, subject_runs, face_embedder, config
                )
            else:
                match = match_keep_reference(known.gallery, runs, face_embedder, config)
            logger.info(
                "reference %s matched %d of %d track runs by %s",
                known.name,
                len(match.matched_runs),
                len(runs.tracks),
                "face embedding" if match.is_matched_by_face else "appearance",
            )
            matches[known] = match
            person_indexes = [runs.person_indexes[run] for run in match.matched_runs]
            fixed_labels[person_indexes] = is_subject[person_indexes] if known.must_hide else 1
        return Recognition(runs, matches, fixed_labels)

    def track_hidden_people(
        self,
        people: list[PersonCandidate],
        recognition: Recognition,
        media: MediaSource,
        scan: Scan,
    ) -> list[PersonCandidate]:
        """Return `people` with extra paths wherever a `--hide` person's head shows without a face.

        Someone who is found only in that way is appended. `media` is decoded again where needed.
        """
        if not (matches := recognition.hide_matches):
            return people
        run_tracks = recognition.runs.tracks
        targets = [
            TrackingTarget(
                match.gallery,
                [track for run in sorted(match.matched_runs) for track in run_tracks[run]],
            )
            for match in matches.values()
        ]
        subject_tracks = [
            track for person in people if person.verdict == "keep" for track in person.tracks
        ]
        all_paths = track_actors(media, scan, targets, subject_tracks, self._config.actor_tracking)
        result = list(people)
        for (known, match), paths in zip(matches.items(), all_paths, strict=True):
            if not paths:
                continue
            for index, person in enumerate(result):
                if person.name == known.name and person.verdict == "hide":
                    result[index] = replace(person, extra_paths=[*person.extra_paths, *paths])
                    break
            else:
                unnamed = PersonCandidate([], 0, "hide", extra_paths=paths)
                result.append(_apply_name(unnamed, known, match))
        return result

    def format_notices(self, plan: Plan, names_matched_by_face: Set[str]) -> list[str]:
        """Return notices that say where `plan` has each known person, and whom `--hide` also hid.

        The references in `names_matched_by_face` are reported as found by face.
        """
        notices = [] if self._face_embedder else [NO_FACE_EMBEDDER_NOTICE]
        for name in (known.name for known in self._people):
            time_ranges = sorted(
                span for person in plan.people if person.name == name for span in plan.spans(person)
            )
            if not time_ranges:
                notices.append(f"{name} was not found")
                continue
            method = "face" if name in names_matched_by_face else "clothes and hair"
            notice = f"{name} was found by {method}"
            if plan.source.frames > 1:
                max_count = self._config.max_notice_time_ranges
                notice += f" at {format_time_ranges(time_ranges, max_count)}"
            notices.append(notice)
        for name in self.hidden_names:
            reason = UNRESOLVED_REASON_PREFIX + name
            if person_ids := [str(person.id) for person in plan.people if person.reason == reason]:
                notices.append(f"hidden because {reason}: person {', '.join(person_ids)}")
        return notices


@lru_cache(256)
def _load_gallery(
    reference: str,
    content_hashes: tuple[str, ...],
    face_detector: FaceDetector,
    face_embedder: FaceEmbedder | None,
    context_encoder: Dinov2Encoder | None,
    config: RecognitionConfig,
) -> AppearanceGallery:
    """`content_hashes` is part of the cache key, so that a changed reference is loaded again."""
    gallery_config = config.matching.gallery
    crops = load_reference_crops(reference, face_detector, config.enrollment)
    templates = [build_template(crop, face_embedder, use_tokens=True) for crop in crops]
    for crop in crops:
        templates += map(build_template, augment_crop(crop, gallery_config))
    return AppearanceGallery(templates, context_encoder, gallery_config)


def _assign_names(references: set[PathLike]) -> dict[PathLike, str]:
    """Return each reference's file name, or its whole path if that name is not unique."""
    short_names = {
        reference: Path(reference).name if Path(reference).exists() else str(reference)
        for reference in references
    }
    name_counts = Counter(short_names.values())
    return {
        reference: name if name and name_counts[name] == 1 else str(reference)
        for reference, name in short_names.items()
    }


def _split_by_identity(
    person: PersonCandidate,
    person_runs: range,
    known_by_run: dict[int, KnownPerson],
    recognition: Recognition,
) -> Iterator[PersonCandidate]:
    """Yield one candidate for `person`, or several if their runs belong to different people."""
    hide_matches = recognition.hide_matches
    # By run: the first `--hide` reference for which it is neither matched nor excluded.
    unresolved_by_run = {
        run: next(
            (known for known in hide_matches if not hide_matches[known].is_resolved(run)), None
        )
        for run in person_runs
    }
    # By the matched reference, and by the unresolved reference that overrides a "keep".
    groups: defaultdict[tuple[KnownPerson | None, KnownPerson | None], list[int]] = defaultdict(
        list
    )
    for run in person_runs:
        known = known_by_run.get(run)
        is_kept = not known.must_hide if known else person.verdict == "keep"
        groups[known, unresolved_by_run[run] if is_kept else None].append(run)

    for (known, overriding), group in groups.items():
        tracks = sort_tracks(track for run in group for track in recognition.runs.tracks[run])
        candidate = replace(person, tracks=tracks, extra_paths=())
        if known:
            candidate = _apply_name(candidate, known, recognition.matches[known])
        if overriding:
            reason = UNRESOLVED_REASON_PREFIX + overriding.name
            candidate = replace(candidate, verdict="hide", by="cast", reason=reason)
        elif candidate.by == "model" and any(unresolved_by_run[run] for run in group):
            candidate = replace(candidate, may_be_ordered_hidden=True)
        yield candidate


def _apply_name(person: PersonCandidate, known: KnownPerson, match: MatchResult) -> PersonCandidate:
    return replace(
        person,
        verdict="hide" if known.must_hide else "keep",
        by="cast",
        name=known.name,
        is_name_matched_by_face=match.is_matched_by_face,
    )


def _merge_by_name(people: list[PersonCandidate]) -> list[PersonCandidate]:
    """Return `people` with those of one name and verdict merged into the first of them."""
    groups: defaultdict[tuple[str, str] | int, list[PersonCandidate]] = defaultdict(list)
    for index, person in enumerate(people):
        groups[(person.name, person.verdict) if person.name else index].append(person)
    return [
        replace(group[0], tracks=sort_tracks(track for person in group for track in person.tracks))
        for group in groups.values()
    ]
