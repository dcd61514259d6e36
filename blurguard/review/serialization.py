"""Conversion of a plan's people, tracks and findings to the JSON that the page reads.

Every time in that JSON is a pts offset from the source's first frame.
"""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np

from blurguard.errors import UsageError
from blurguard.pipeline.thumbnails import select_best_keyframe
from blurguard.pipeline.verify import Finding
from blurguard.plan.schema import Person, PlanContent
from blurguard.plan.tracks import Keyframe
from blurguard.utils.directories import compute_key
from blurguard.utils.geometry import compute_intersection_area, interpolate

JsonObject = dict[str, Any]

FINGERPRINT_LENGTH = 10
OVERLAP_SAMPLE_INTERVAL_SECONDS = 0.1
STALE_REQUEST_MESSAGE = "that has changed since the page showed it: look again"
COPIED_PERSON_FIELDS = {
    "id",
    "verdict",
    "by",
    "probability",
    "doubt",
    "kind",
    "style",
    "cover",
    "name",
    "reason",
}
KIND_LABELS = {"face": "Person", "region": "Box", "clear": "Never-mask area"}


def compute_fingerprint(person: Person) -> str:
    """Return a hash of the tracks of `person`, which detects that an id has been reassigned."""
    keyframes = [(track[0], track[len(track) // 2], track[-1]) for track in person.tracks]
    return compute_key(person.kind, keyframes)[:FINGERPRINT_LENGTH]


def resolve_person(plan: PlanContent, person_id: int, fingerprint: str) -> Person:
    """Return the person `person_id`, or raise `UsageError` if `fingerprint` does not match.

    The check prevents a click on a stale card from exposing someone else.
    """
    person = plan.person(person_id)
    if compute_fingerprint(person) != fingerprint:
        raise UsageError(STALE_REQUEST_MESSAGE)
    return person


def format_title(person: Person) -> str:
    """Return the name of `person`, or else a title such as "Box 4"."""
    return person.name or f"{KIND_LABELS[person.kind]} {person.id}"


def serialize_people(plan: PlanContent) -> list[JsonObject]:
    """Return one object for each of `plan.people`, in order, without its tracks."""
    clear_tracks = _list_clear_area_tracks(plan)
    return [_serialize_person(plan, person, clear_tracks) for person in plan.people]


def is_featured(person: JsonObject) -> bool:
    """Return whether the serialized `person` is a face listed apart from the hidden crowd."""
    is_corrected = person["by"] == "user"
    return person["kind"] == "face" and bool(person["visible"] or person["doubt"] or is_corrected)


def serialize_tracks(plan: PlanContent, start_offset: int, end_offset: int) -> list[JsonObject]:
    """Return the tracks that overlap the range from `start_offset` to `end_offset`.

    The page fetches one window at a time, as a long plan's tracks take megabytes.
    """
    origin = plan.source.start
    return [
        {"id": person.id, "track": _shift_track(track, origin)}
        for person in plan.people
        for track in person.tracks
        if track[0][0] <= origin + end_offset and track[-1][0] >= origin + start_offset
    ]


def serialize_findings(plan: PlanContent, findings: Mapping[int, Finding]) -> list[JsonObject]:
    """Return one object for each of `findings`, which are keyed by their verification's index."""
    clear_tracks = _list_clear_area_tracks(plan)
    return [
        {
            "index": index,
            "kind": finding.kind,
            "person": finding.person,
            "inClearArea": _has_overlap(plan, [finding.track], clear_tracks),
            "track": _shift_track(finding.track, plan.source.start),
        }
        for index, finding in findings.items()
    ]


def _serialize_person(
    plan: PlanContent, person: Person, clear_tracks: list[list[Keyframe]]
) -> JsonObject:
    source, origin = plan.source, plan.source.start
    is_face = person.kind == "face"
    is_exposed = is_face and person.hidden and _has_overlap(plan, person.tracks, clear_tracks)
    return person.model_dump(include=COPIED_PERSON_FIELDS) | {
        "title": format_title(person),
        "fingerprint": compute_fingerprint(person),
        "exposed": is_exposed,
        "visible": is_face and (is_exposed or not person.hidden),
        "thumbnailTime": select_best_keyframe(person, source)[0] - origin,
        "spans": [
            (source.to_pts(start_seconds) - origin, source.to_pts(end_seconds) - origin)
            for start_seconds, end_seconds in plan.spans(person)
        ],
        "placed": [pts - origin for pts in person.placed or ()],
        "unsure": [(start - origin, end - origin) for start, end in person.unsure or ()],
    }


def _shift_track(track: list[Keyframe], origin_pts: int) -> list[tuple[int, ...]]:
    return [(pts - origin_pts, *box) for pts, *box in track]


def _list_clear_area_tracks(plan: PlanContent) -> list[list[Keyframe]]:
    return [track for person in plan.people if person.kind == "clear" for track in person.tracks]


def _has_overlap(
    plan: PlanContent, face_tracks: list[list[Keyframe]], clear_tracks: list[list[Keyframe]]
) -> bool:
    """Return whether any face box intersects any clear area at any sampled time."""
    if not clear_tracks:
        return False
    interval = plan.source.to_pts_duration(OVERLAP_SAMPLE_INTERVAL_SECONDS)
    for face_track, clear_track in product(face_tracks, clear_tracks):
        start = max(face_track[0][0], clear_track[0][0])
        end = min(face_track[-1][0], clear_track[-1][0])
        if start <= end:
            timestamps = np.append(np.arange(start, end, interval), end)
            face_boxes, clear_boxes = (
                interpolate(keyframes[:, 0], keyframes[:, 1:], timestamps)
                for keyframes in map(np.array, (face_track, clear_track))
            )
            if compute_intersection_area(face_boxes, clear_boxes).any():
                return True
    return False
