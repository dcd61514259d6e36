"""The analysis of one media source into a `Plan`.

scan -> false-positive filter -> tracklet linking -> DNN-CRF -> policy -> Plan. Each stage returns
new values and leaves its input unchanged.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from blurguard.classification.classifier import load_classifier
from blurguard.classification.policy import (
    assign_review_reasons,
    assign_verdicts,
    drop_isolated_false_positives,
)
from blurguard.errors import PlanError
from blurguard.media.frame import MediaSource
from blurguard.media.source import hash_source, open_media
from blurguard.pipeline.models import get_model_fingerprint, load_known_people, load_model_bundle
from blurguard.pipeline.segments import scan_in_segments
from blurguard.plan.corrections import read_store
from blurguard.plan.discovery import find_changed_plan_files
from blurguard.plan.matching import assign_stable_ids
from blurguard.plan.plan import Plan
from blurguard.plan.schema import (
    HIDE_EVERYONE_RULE,
    Person,
    Provenance,
    SourceInfo,
    compute_checksums,
    format_hide_rule,
)
from blurguard.plan.storage import find_latest_stored_plan
from blurguard.plan.tracks import build_track
from blurguard.progress import (
    FractionCallback,
    ProgressCallback,
    discard_progress,
    make_stage_reporter,
)
from blurguard.reid.candidate import BoxPath, PersonCandidate
from blurguard.reid.identities import interpolate_gaps, merge_identities
from blurguard.reid.linking import link_tracks
from blurguard.runtime.sessions import get_fallback_notices
from blurguard.settings import PathLike, Settings
from blurguard.tracking.config import ModelBundle
from blurguard.tracking.edges import duplicate_across_seam, extend_tracks_at_edges
from blurguard.tracking.false_positives import filter_false_positives, load_face_filter
from blurguard.tracking.scan import Scan
from blurguard.utils.arguments import check_argument_types
from blurguard.utils.directories import compute_key
from blurguard.utils.geometry import compute_box_scale

if TYPE_CHECKING:  # `recognition` is imported only for `--keep` and `--hide`
    from blurguard.recognition.known_people import KnownPeople

logger = logging.getLogger(__name__)

NO_CONTEXT_ENCODER_NOTICE = (
    "the scene model is missing, so people were judged more strictly and subjects may be hidden: "
    "run `blurguard doctor` when online"
)
ROTATED_NOTICE = "the picture seems to be sideways or upside down, and was searched that way too"


@check_argument_types
def analyze(
    src: PathLike, settings: Settings | None = None, progress: ProgressCallback | None = None
) -> Plan:
    """Return the plan of the video or photo at `src`, with its stored corrections applied.

    `settings` defaults to `Settings()`. `progress` receives updates of the "analyze" stage.
    """
    path = Path(src)
    report = make_stage_reporter(progress, path, "analyze")
    return analyze_media(open_media(path), path, hash_source(path), settings or Settings(), report)


def analyze_media(
    media: MediaSource,
    path: Path,
    sha256: str,
    settings: Settings,
    report: FractionCallback = discard_progress,
    load_replaced_plan: Callable[[], Plan | None] = lambda: None,
) -> Plan:
    """Return the plan of `media`, which was opened from `path`.

    `sha256` is the file's hash. It is empty for a source that is no file, which gets no provenance
    and no corrections. People keep their ids from the plan that `load_replaced_plan` returns, or
    else from the source's latest stored plan. `report` receives the fraction completed.
    """
    if sha256:  # an invalid plan file fails before the scan instead of after it
        find_changed_plan_files(read_store(sha256), sha256, path.absolute())
    known_people = load_known_people(settings)
    models = load_model_bundle(settings, known_people.observer if known_people else None)
    analysis_key = compute_analysis_key(settings) if sha256 else ""
    # `scan` is rebound after each stage, so that tracks are freed as soon as nothing needs them.
    scan = scan_in_segments(media, sha256, analysis_key, models, settings, report)
    scan = filter_scan(scan, settings)
    people = classify_people(media, scan, models, settings, known_people)
    names_matched_by_face = {
        person.name for person in people if person.name and person.is_name_matched_by_face
    }
    scan = replace(scan, tracks=[])
    plan = build_plan(_drain(people), scan, media, path, sha256)
    if sha256:
        hide_rules = [HIDE_EVERYONE_RULE] if settings.everyone else []
        hide_rules += map(format_hide_rule, known_people.hidden_names if known_people else [])
        checksums = compute_checksums(plan.people)
        plan.stamp = Provenance(analysis=analysis_key, orders=hide_rules, seals=checksums)
        previous_plan = load_replaced_plan() or _load_latest_plan(sha256)
        plan.sync_corrections()
        plan = assign_stable_ids(plan, previous_plan, read_store(sha256))
    plan.notices = list(_iter_notices(scan, models, settings, plan))
    if known_people:
        plan.notices += known_people.format_notices(plan, names_matched_by_face)
    report(1)
    return plan


def compute_analysis_key(settings: Settings) -> str:
    """Return a hash of all that can change an analysis: version, models and these `settings`."""
    fingerprint = get_model_fingerprint(settings)
    known_people = load_known_people(settings)
    references_key = known_people.cache_key if known_people else None
    return compute_key(
        version("blurguard"), fingerprint, settings.everyone, settings.keep_above, references_key
    )


def filter_scan(scan: Scan, settings: Settings) -> Scan:
    """Return `scan` without the tracks that the face filter in `settings.models` rejects."""
    tracks = filter_false_positives(scan, load_face_filter(settings.models))
    logger.debug("the false-positive filter kept %d of %d tracks", len(tracks), len(scan.tracks))
    return replace(scan, tracks=tracks)


def classify_people(
    media: MediaSource,
    scan: Scan,
    models: ModelBundle,
    settings: Settings,
    known_people: "KnownPeople | None" = None,
) -> list[PersonCandidate]:
    """Return the people in `scan`, which `filter_scan` has filtered, with their verdicts.

    `media` is decoded again only to track the `--hide` references of `known_people`.
    """
    linked_tracks = link_tracks(scan, models.face_embedder)
    classifier = load_classifier(settings.models)
    if not models.context_encoder:
        logger.info("no context encoder: classifying without context features")
    probabilities = classifier.predict_probabilities(scan, linked_tracks)

    recognition = None
    if known_people:
        # Recognition follows the classifier, because it needs to know who would be kept.
        is_subject = probabilities > settings.keep_above
        recognition = known_people.recognize(linked_tracks, scan, is_subject)
        if recognition.fixed_labels.any():
            # A second pass propagates the known labels through the CRF. The minimum ensures that
            # naming one person may hide another, but never uncovers one.
            logger.info("classifying again with the labels of the recognized people fixed")
            labels = recognition.fixed_labels
            conditioned = classifier.predict_probabilities(scan, linked_tracks, labels)
            probabilities = np.minimum(probabilities, conditioned)

    people = assign_verdicts(linked_tracks, probabilities, settings.keep_above, settings.everyone)
    if recognition:
        people = recognition.apply(people)
    # Identities merge across shots after the verdicts, not before the classifier: the similarity
    # that a merge needs depends on whether it would uncover someone.
    people = merge_identities(people, scan, models.face_embedder)
    # This part of the false-positive filter also needs verdicts: it retains a doubtful face only
    # near a passer-by.
    people = drop_isolated_false_positives(people, scan.seconds_per_pts)
    people = assign_review_reasons(
        people, scan, classifier.is_out_of_distribution, settings.keep_above
    )
    people = [_extend_coverage(person, scan) for person in people]
    if known_people and recognition:
        people = known_people.track_hidden_people(people, recognition, media, scan)
    logger.debug("%d linked track groups gave %d people", len(linked_tracks), len(people))
    return people


def _extend_coverage(person: PersonCandidate, scan: Scan) -> PersonCandidate:
    """Return a hidden `person` with extra paths across short gaps and at the frame's edges."""
    if person.verdict != "hide":
        return person
    gap_paths = interpolate_gaps(person.tracks, scan)
    edge_paths = extend_tracks_at_edges(person.tracks, scan)
    return replace(person, extra_paths=[*person.extra_paths, *gap_paths, *edge_paths])


def build_plan(
    people: Iterable[PersonCandidate], scan: Scan, media: MediaSource, path: Path, sha256: str
) -> Plan:
    """Return a plan of `people`, with ids from 1 and boxes in the pixels of `media`.

    `path` and `sha256` identify the source. `scan.tracks` is not read.
    """
    source = SourceInfo(
        path=str(path.absolute()),
        sha256=sha256,
        width=media.size[0],
        height=media.size[1],
        frames=scan.frame_count,
        time_base=media.time_base.as_integer_ratio(),
        start=int(scan.pts[0]),
        end=int(scan.pts[-1]),
    )
    box_scale = compute_box_scale(scan.size, media.size)
    plan_people = [
        Person(
            id=person_id,
            verdict=person.verdict,
            by=person.by,
            probability=round(person.probability, 3),
            uncertain=person.is_uncertain(),
            doubt=person.doubt,
            name=person.name,
            reason=person.reason,
            ordered_hidden=_is_ordered_hidden(person) or None,
            leans=person.compute_roll_keyframes(),
            clearest=person.find_best_face_pts(),
            tracks=sorted(
                build_track(pts, boxes * box_scale) for pts, boxes in _list_paths(person, scan)
            ),
        )
        for person_id, person in enumerate(people, 1)
    ]
    return Plan(source=source, cuts=scan.cuts.tolist(), people=plan_people)


def _is_ordered_hidden(person: PersonCandidate) -> bool:
    return person.may_be_ordered_hidden or (person.by == "cast" and person.verdict == "hide")


def _list_paths(person: PersonCandidate, scan: Scan) -> list[BoxPath]:
    if not scan.is_panorama:
        return person.paths
    return [copy for path in person.paths for copy in duplicate_across_seam(*path, scan.size[0])]


def _drain(people: list[PersonCandidate]) -> Iterator[PersonCandidate]:
    """Yield `people` in order while emptying the list.

    Each person's tracks are then freed as their part of the plan is built, which bounds the peak
    memory of a long video.
    """
    people.reverse()
    while people:
        yield people.pop()


def _load_latest_plan(sha256: str) -> Plan | None:
    try:
        path = find_latest_stored_plan(sha256)
        return Plan.load(path) if path else None
    except PlanError as error:  # that plan would only have supplied person ids
        logger.info("not reusing person ids from the stored plan: %s", error)
        return None


def _iter_notices(scan: Scan, models: ModelBundle, settings: Settings, plan: Plan) -> Iterator[str]:
    if plan.people and not models.context_encoder and not settings.everyone:
        yield NO_CONTEXT_ENCODER_NOTICE
    yield from get_fallback_notices(settings.device)
    if scan.is_rotated:
        yield ROTATED_NOTICE
