"""Inferring the `Provenance` that a plan of version 1 lacks."""

import json
import re
from contextlib import suppress
from pathlib import Path

from blurguard.plan.schema import (
    HIDE_EVERYONE_RULE,
    Person,
    PlanContent,
    Provenance,
    compute_checksums,
    format_hide_rule,
)
from blurguard.plan.storage import get_plans_directory
from blurguard.utils.directories import compute_key, get_data_directory

# Plan version 1 marked every hidden person above this probability as uncertain.
V1_UNCERTAIN_PROBABILITY = 0.2
V1_KNOWN_PERSON_NOTICE = re.compile(r"(.*) was (?:not found|found by .*)", re.DOTALL)


def infer_provenance(plan: PlanContent, path: Path | None = None) -> Provenance:
    """Return a provenance for a `plan` without one: of version 1, or built by a program.

    It has checksums only for the people whom the analysis left as they are, so the others count as
    edited. `path` is the plan's file, if any. This also sets `ordered_hidden`, which version 1
    lacks, on the people whom `--hide` matched.
    """
    v1_checksums = _read_v1_checksums(path) if path else set()
    unedited_people = [person for person in plan.people if not _is_edited(person, v1_checksums)]
    is_stored = path is not None and path.resolve().parent == get_plans_directory().resolve()
    stored_stem = path.stem if path and is_stored else ""
    rules = []
    if "-everyone" in stored_stem or any(person.by == "everyone" for person in plan.people):
        rules.append(HIDE_EVERYONE_RULE)
    matched_people = [person for person in plan.people if person.hidden and person.by == "cast"]
    if "-hide-" in stored_stem or matched_people:
        matches = map(V1_KNOWN_PERSON_NOTICE.fullmatch, plan.notices)
        rules += [format_hide_rule(match[1]) for match in matches if match]
    for person in matched_people:
        person.ordered_hidden = True
    return Provenance(orders=rules, seals=compute_checksums(unedited_people))


def _is_edited(person: Person, v1_checksums: set[str]) -> bool:
    if person.by == "user":
        return True
    if v1_checksums:
        checksum = compute_key(person.verdict, person.style, person.kind, person.tracks)
        return checksum not in v1_checksums
    is_likely_subject = (person.probability or 0) > V1_UNCERTAIN_PROBABILITY
    return person.hidden and person.by == "model" and is_likely_subject and not person.uncertain


def _read_v1_checksums(plan_path: Path) -> set[str]:
    """Return the person checksums that version 1 kept in the data directory for `plan_path`."""
    with suppress(OSError, ValueError):
        path = get_data_directory() / "origins" / f"{compute_key(plan_path.resolve())}.json"
        _, checksums = json.loads(path.read_bytes())
        return set(checksums)
    return set()
