"""Detecting a user's edits to a plan, in memory or in its file, and recording them as corrections.

An edit is a difference between a person's checksum and the one in the plan's `Provenance`.
"""

import time
from collections.abc import Callable, Container, Mapping
from pathlib import Path

from blurguard.plan.corrections import Correction, CorrectionStore, TrackedPlanFile
from blurguard.plan.discovery import MISSING_DIGEST, get_file_key
from blurguard.plan.migration import infer_provenance
from blurguard.plan.schema import NO_PERSON_ID, Person, PlanContent, Provenance, compute_checksums
from blurguard.plan.storage import PlanFile
from blurguard.utils.directories import compute_key

DELETED_CHECKSUM = "deleted--"  # stored for a person who was deleted from a plan file
MAX_MTIME_LAG_NS = 20_000_000  # a file's mtime can trail the system clock


def record_edits(
    plan: PlanContent,
    store: CorrectionStore,
    estimate_time_ns: Callable[[Person], int],
    revision: int,
    decision_times_ns: Mapping[int, int],
    discarded_tracks: Container[object] = (),
) -> list[str]:
    """Add the differences between `plan` and its stamp to `store`, and update the stamp.

    Returns the ids of the new corrections. People in `decision_times_ns` are recorded even if they
    are unchanged. The same edit with the same decision time, or else the same `revision`, is one
    correction. Stored regions with `discarded_tracks` are removed, even if `plan` lacks them.
    """
    provenance, checksums = plan.stamp or infer_provenance(plan), compute_checksums(plan.people)
    person_ids = dict(provenance.corrections)  # by correction id
    # Whatever the clocks say, an edit is newer than every correction that its plan has applied.
    applied = (correction for correction in store.corrections if correction.id in person_ids)
    min_time_ns = 1 + max((correction.at for correction in applied), default=0)
    recorded_checksums, unchanged_ids = set(provenance.seals.values()), {NO_PERSON_ID}
    corrections = {}
    for person in plan.people:
        checksum, time_ns = checksums[person.id], decision_times_ns.get(person.id)
        if time_ns is None and (
            checksum in recorded_checksums
            or not _is_decision(person, provenance.seals.get(person.id, DELETED_CHECKSUM))
        ):
            unchanged_ids.add(person.id)
            continue
        key = compute_key(person.id, checksum, time_ns or revision)
        time_ns = estimate_time_ns(person) if time_ns is None else time_ns
        at = max(time_ns, min_time_ns + 1 if person.hidden else min_time_ns)
        corrections[key] = Correction(
            id=key, at=at, person=person.model_copy(), under=provenance.orders
        )
        person_ids[key] = person.id
    stale_ids = [
        stored.id
        for stored in store.corrections
        if stored.person and stored.person.kind != "face" and stored.id not in corrections
        if person_ids.get(stored.id, NO_PERSON_ID) not in unchanged_ids
        or stored.person.tracks in discarded_tracks
    ]
    if stale_ids:
        key = compute_key(stale_ids, revision)
        corrections[key] = Correction(id=key, at=min_time_ns, removes=stale_ids)
        person_ids |= dict.fromkeys([*stale_ids, key], NO_PERSON_ID)
    store.add(corrections.values())
    plan.stamp = provenance.model_copy(update={"seals": checksums, "corrections": person_ids})
    return list(corrections)


def _is_decision(person: Person, recorded_checksum: str) -> bool:
    """Return whether the change to `person` is a user's decision about their visibility."""
    if recorded_checksum == DELETED_CHECKSUM:
        return person.by != "audit"
    if person.hidden or person.kind != "face" or not recorded_checksum.startswith("k-"):
        return True
    # Moving a kept person's box is not a decision to keep them.
    return person.by == "user" and not recorded_checksum.startswith("k-user-")


def track_plan_file(
    store: CorrectionStore, path: Path, digest: str, provenance: Provenance | None
) -> TrackedPlanFile:
    """Track the plan file at `path` in `store`, with its SHA-256 `digest` and its `provenance`."""
    stamp_key = compute_key(provenance and provenance.model_dump())
    store.files[get_file_key(path)] = tracked = TrackedPlanFile(digest=digest, stamp=stamp_key)
    return tracked


def record_file_edits(store: CorrectionStore, files: list[PlanFile]) -> None:
    """Add the manual edits in `files` to `store`, and update the stamps of their contents."""
    latest_time_ns = max((correction.at for correction in store.corrections), default=0)
    for file in files:
        _record_edits_in_file(store, file, latest_time_ns)


def _record_edits_in_file(store: CorrectionStore, file: PlanFile, latest_time_ns: int) -> None:
    """Tracked files were last checked for edits at `latest_time_ns`, or later."""
    plan, other_files = file.content, list(store.files.values())
    previous = store.files.get(get_file_key(file.path))
    tracked = track_plan_file(store, file.path, file.digest, plan.stamp)
    plan.stamp = provenance = plan.stamp or infer_provenance(plan, file.path)
    deleted_checksums = dict.fromkeys(provenance.seals, DELETED_CHECKSUM)
    is_tracked = False
    if previous and previous.stamp == tracked.stamp and previous.digest != MISSING_DIGEST:
        is_tracked = True
        provenance.seals |= previous.seals
        provenance.corrections |= previous.corrections
    else:
        # It may be a tracked file that has moved. Inheriting only the keeps can only hide more.
        for other in other_files:
            if other.stamp == tracked.stamp and other.digest in (MISSING_DIGEST, file.digest):
                provenance.seals |= {
                    person_id: checksum
                    for person_id, checksum in other.seals.items()
                    if checksum[:2] == "k-"
                }

    def estimate_time_ns(person: Person) -> int:
        """Err late for a hide and early for a keep: the mtime may be that of a later copy."""
        now_ns, max_time_ns = time.time_ns(), file.mtime_ns + MAX_MTIME_LAG_NS
        if person.hidden:
            return max(min(max_time_ns, now_ns), latest_time_ns + 1 if is_tracked else 0)
        if not is_tracked or max_time_ns < latest_time_ns:
            return 0
        return max(min(file.mtime_ns, now_ns), latest_time_ns + 1)

    record_edits(plan, store, estimate_time_ns, file.mtime_ns, {})
    tracked.seals = deleted_checksums | plan.stamp.seals
    tracked.corrections = plan.stamp.corrections
