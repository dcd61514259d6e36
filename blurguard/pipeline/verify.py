"""Auditing a rendered output for faces that are still exposed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from blurguard.detection.detections import SCORE
from blurguard.detection.detector import load_face_detector
from blurguard.detection.preprocessing import compute_analysis_size
from blurguard.detection.verification import detect_visible_faces
from blurguard.errors import PlanError
from blurguard.media.frame import MediaSource
from blurguard.media.source import open_media
from blurguard.pipeline.thumbnails import select_best_keyframe
from blurguard.plan.plan import Plan
from blurguard.plan.schema import SourceInfo
from blurguard.plan.timeline import Timeline
from blurguard.plan.tracks import Keyframe, build_track
from blurguard.progress import FractionCallback, ProgressCallback, make_stage_reporter
from blurguard.settings import PathLike, Settings
from blurguard.utils.arguments import check_argument_types
from blurguard.utils.geometry import (
    Array,
    compute_areas,
    compute_box_scale,
    compute_intersection_area,
    compute_iou,
    match_greedy,
)


@dataclass(frozen=True)
class AuditConfig:
    """Which detections in an output count as exposed faces."""

    min_peak_score: float = 0.8  # a tracklet with one such detection is reported
    min_median_score: float = 0.66  # so is a persistent tracklet with this median
    min_persistent_frames: int = 8
    max_gap_seconds: float = 0.3  # without a detection, before a tracklet ends
    max_association_cost: float = 0.85  # 1 - IoU with the tracklet's last box
    min_kept_iou: float = 0.25  # above it, a detection belongs to a kept box
    min_kept_overlap_fraction: float = 0.7  # likewise, of the detection's area
    mask_padding_seconds: float = 0.3  # of a new mask, before and after its finding
    # Around a masked finding: the padding, the mask's fade, and time to detect a persistent face.
    recheck_window_seconds: float = 0.8


DEFAULT_AUDIT_CONFIG = AuditConfig()


@dataclass(frozen=True)
class Finding:
    """An exposed face that is not a kept person's, or a kept person who needs review.

    The field names are the keys of `--json`.
    """

    start: float  # seconds
    end: float  # seconds
    box: tuple[int, int, int, int]  # x1, y1, x2, y2 in source pixels, at the best frame
    score: float  # the peak detection score, or the probability of a kept `person`
    track: list[Keyframe]  # in the plan's pts
    kind: Literal["uncovered", "doubtful keep"] = "uncovered"
    person: int | None = None  # the id of a kept person


class _Detection(NamedTuple):
    pts: int
    box: Array  # (4,), in source pixels
    score: float


_FrameDetections = tuple[int, Array, Array]  # pts, (N, 4) boxes and (N,) scores


@check_argument_types
def verify(
    output: PathLike,
    plan: Plan,
    settings: Settings | None = None,
    progress: ProgressCallback | None = None,
) -> list[Finding]:
    """Search every frame of `output`, rendered from `plan`, and return the findings by start."""
    path = Path(output)
    plan = plan.resolve()
    on_fraction = make_stage_reporter(progress, path, "verify")
    exposed = find_exposed_faces(open_media(path), plan, settings or Settings(), on_fraction)
    return sorted([*exposed, *_iter_uncertain_keeps(plan)], key=lambda finding: finding.start)


def _iter_uncertain_keeps(plan: Plan) -> Iterator[Finding]:
    for person in plan.people:
        if person.doubt and not person.hidden:
            spans = plan.spans(person)
            pts, x1, y1, x2, y2 = select_best_keyframe(person, plan.source)
            track = next(track for track in person.tracks if track[0][0] <= pts <= track[-1][0])
            start, end, score = spans[0][0], spans[-1][1], person.probability or 0
            yield Finding(start, end, (x1, y1, x2, y2), score, track, "doubtful keep", person.id)


def find_exposed_faces(
    media: MediaSource,
    plan: Plan,
    settings: Settings,
    on_fraction: FractionCallback,
    masked_findings: Sequence[Finding] = (),
    config: AuditConfig = DEFAULT_AUDIT_CONFIG,
) -> list[Finding]:
    """Return the faces in the rendered `media` that `plan` does not keep, ordered by start.

    With `masked_findings`, an earlier pass's findings that have since been masked, only the frames
    around those are searched, because no others have changed.
    """
    source = plan.source
    if media.size != source.size:
        raise PlanError(f"source.width: the plan is for a {source.width}x{source.height} picture")
    frames = _iter_unexplained_faces(media, plan, settings, on_fraction, masked_findings, config)
    findings = [
        _build_finding(tracklet, source)
        for tracklet in _link_detections(frames, source, config)
        if _is_confident(tracklet, config)
    ]
    return sorted(findings, key=lambda finding: finding.start)


def hide_findings(
    plan: Plan, findings: list[Finding], config: AuditConfig = DEFAULT_AUDIT_CONFIG
) -> None:
    """Add a hidden person to `plan` for each of `findings`, padded in time within its shot."""
    padding = plan.source.to_pts(config.mask_padding_seconds) - plan.source.start
    for finding in findings:
        first, last = finding.track[0], finding.track[-1]
        start_pts = max(first[0] - padding, plan.shots.get_bounds(first[0])[0])
        end_pts = min(last[0] + padding, plan.shots.get_bounds(last[0])[1])
        before = [(start_pts, *first[1:])] if start_pts < first[0] else []
        after = [(end_pts, *last[1:])] if end_pts > last[0] else []
        plan.add_person(verdict="hide", by="audit", tracks=[[*before, *finding.track, *after]])


def _iter_unexplained_faces(
    media: MediaSource,
    plan: Plan,
    settings: Settings,
    on_fraction: FractionCallback,
    masked_findings: Sequence[Finding],
    config: AuditConfig,
) -> Iterator[_FrameDetections]:
    """Yield, for every frame, the detections that lie on no kept face and in no clear area."""
    source, window = plan.source, config.recheck_window_seconds
    time_ranges = [(finding.start, finding.end) for finding in masked_findings]
    starts, ends = np.reshape(time_ranges, (-1, 2)).T

    def should_search(seconds: float) -> bool:
        is_near = (starts - window <= seconds) & (seconds <= ends + window)
        return not masked_findings or bool(is_near.any())

    kept_timeline = Timeline(
        person for person in plan.people if not person.hidden and person.kind != "region"
    )
    box_scale = compute_box_scale(compute_analysis_size(media), media.size)
    detector = load_face_detector(settings.models, settings.device)
    frame_count = 0
    for seconds, faces in detect_visible_faces(media, detector, should_search):
        frame_count += 1
        pts = source.to_pts(seconds)
        boxes = faces[:, :4] * box_scale
        kept_boxes = np.array([entry.box for entry in kept_timeline.query(pts)]).reshape(-1, 4)
        is_unexplained = ~_match_kept_boxes(boxes, kept_boxes, config)
        yield pts, boxes[is_unexplained], faces[is_unexplained, SCORE]
        on_fraction(frame_count / source.frames)
    if frame_count != source.frames:
        raise PlanError(f"source.frames: the plan is for {source.frames} frames, not {frame_count}")


def _match_kept_boxes(boxes: Array, kept_boxes: Array, config: AuditConfig) -> Array:
    """Return an (N,) mask of the (N, 4) `boxes` that lie on one of the (M, 4) `kept_boxes`."""
    min_areas = config.min_kept_overlap_fraction * compute_areas(boxes)[:, None]
    is_inside = compute_intersection_area(boxes[:, None], kept_boxes) > min_areas
    return (is_inside | (compute_iou(boxes[:, None], kept_boxes) > config.min_kept_iou)).any(axis=1)


def _link_detections(
    frames: Iterable[_FrameDetections], source: SourceInfo, config: AuditConfig
) -> Iterator[list[_Detection]]:
    """Yield IoU-linked tracklets as they end, so that each face is reported once."""
    tracklets: list[list[_Detection]] = []
    for pts, boxes, scores in frames:
        min_seconds = source.to_seconds(pts) - config.max_gap_seconds
        active = []
        for tracklet in tracklets:
            if source.to_seconds(tracklet[-1].pts) < min_seconds:
                yield tracklet
            else:
                active.append(tracklet)
        tracklets = active
        last_boxes = np.array([tracklet[-1].box for tracklet in tracklets]).reshape(-1, 4)
        cost_matrix = 1 - compute_iou(boxes[:, None], last_boxes)
        matches = dict(match_greedy(cost_matrix, config.max_association_cost))
        for row, (box, score) in enumerate(zip(boxes, scores.tolist(), strict=True)):
            if row not in matches:
                tracklets.append([_Detection(pts, box, score)])
            elif pts > tracklets[matches[row]][-1].pts:
                tracklets[matches[row]].append(_Detection(pts, box, score))
    yield from tracklets


def _is_confident(tracklet: list[_Detection], config: AuditConfig) -> bool:
    scores = [detection.score for detection in tracklet]
    if max(scores) >= config.min_peak_score:
        return True
    is_persistent = len(scores) >= config.min_persistent_frames
    return is_persistent and bool(np.median(scores) >= config.min_median_score)


def _build_finding(tracklet: list[_Detection], source: SourceInfo) -> Finding:
    pts, boxes, scores = (np.array(column) for column in zip(*tracklet, strict=True))
    x1, y1, x2, y2 = (round(edge) for edge in boxes[scores.argmax()].tolist())
    start, end = source.to_seconds(tracklet[0].pts), source.to_seconds(tracklet[-1].pts)
    score = round(float(scores.max()), 2)
    return Finding(start, end, (x1, y1, x2, y2), score, build_track(pts, boxes))
