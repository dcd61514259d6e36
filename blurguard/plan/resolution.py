"""Applying the correction store to a plan. The newest decision about a face wins."""

import logging
from collections import defaultdict
from collections.abc import Iterable

from blurguard.plan.corrections import Correction, CorrectionStore
from blurguard.plan.matching import (
    DEFAULT_MATCHING_CONFIG,
    MatchingConfig,
    TrackOverlap,
    compute_range_length,
    find_track_overlaps,
)
from blurguard.plan.schema import (
    HIDE_EVERYONE_RULE,
    NO_PERSON_ID,
    Person,
    PlanContent,
    compute_checksums,
)
from blurguard.plan.tracks import Keyframe, PtsRange, partition_track
from blurguard.utils.directories import compute_key

logger = logging.getLogger(__name__)

_TrackSections = list[tuple[TrackOverlap, PtsRange]]  # pts ranges of the plan's tracks


def apply_corrections(
    plan: PlanContent, store: CorrectionStore, config: MatchingConfig = DEFAULT_MATCHING_CONFIG
) -> None:
    """Apply the corrections in `store` that the provenance of `plan` does not list.

    `plan` changes in place, so that a `Person` which the caller holds stays part of it.
    """
    provenance, corrections = plan.stamp, store.corrections
    assert provenance
    applied_ids = provenance.corrections  # correction id -> person id
    corrected_person_ids = set(applied_ids.values())
    for person in plan.people:
        # A manual edit can change `verdict` without changing `by`.
        if person.id in corrected_person_ids and person.by != "user":
            person.set_user_verdict(person.verdict)
            provenance.seals = provenance.seals | compute_checksums([person])
    if applied_ids.keys() - {correction.id for correction in corrections}:
        provenance.analysis = ""  # only a new analysis removes an undone or forgotten correction
    first_new_index = next(
        (index for index, correction in enumerate(corrections) if correction.id not in applied_ids),
        None,
    )
    if first_new_index is None:
        return

    removed_ids = {removed_id for correction in corrections for removed_id in correction.removes}
    removed_person_ids = {applied_ids.get(removed_id) for removed_id in removed_ids}
    plan.people = [
        person
        for person in plan.people
        if person.kind == "face" or person.id not in removed_person_ids
    ]
    # Newer corrections that were already applied are applied again, so that they still win.
    pending = [
        correction
        for correction in corrections[first_new_index:]
        if correction.id not in removed_ids
    ]
    rules = set(provenance.orders)
    applier = _CorrectionApplier(plan, rules, config)
    targets = {
        correction.id: applier.apply(correction) for correction in _drop_superseded(pending, rules)
    }
    applier.merge_kept_remainders()
    logger.info("applied %d correction(s) to the plan of %s", len(targets), plan.source.path)

    remaining_people = {id(person) for person in plan.people}
    provenance.corrections = (
        dict.fromkeys((correction.id for correction in corrections), NO_PERSON_ID)
        | {key: person_id for key, person_id in applied_ids.items() if key not in removed_ids}
        | {
            key: person.id
            for key, person in targets.items()
            if person and id(person) in remaining_people
        }
    )
    provenance.seals = compute_checksums(plan.people)


def _drop_superseded(corrections: list[Correction], rules: set[str]) -> list[Correction]:
    """Drop each decision about a face if a newer one, valid under `rules`, has equal tracks."""
    decided_track_keys: set[str] = set()
    effective = []
    for correction in reversed(corrections):
        if not (person := correction.person):
            continue
        track_key = compute_key(person.tracks)
        if person.kind != "face" or track_key not in decided_track_keys:
            effective.append(correction)
        if person.kind == "face" and (person.hidden or rules <= set(correction.under)):
            decided_track_keys.add(track_key)
    return effective[::-1]


class _CorrectionApplier:
    """Applies corrections to `plan`, whose analysis ran under the forced-hide `rules`.

    In its methods, `decision` is the `Person` that a correction holds.
    """

    def __init__(self, plan: PlanContent, rules: set[str], config: MatchingConfig) -> None:
        self._plan = plan
        self._rules = rules
        self._config = config
        # Person id -> id in the user's decision. It tells the halves of a split apart.
        self._decision_ids = {person.id: person.id for person in plan.people if person.by == "user"}
        # Each kept person, with a person from whom their tracks were extracted.
        self._kept_remainders: list[tuple[Person, Person]] = []

    def apply(self, correction: Correction) -> Person | None:
        """Apply `correction`, and return the person who holds it, or None if it has no effect."""
        decision, source = correction.person, self._plan.source
        assert decision
        bounds = [(source.start, source.end)]
        tracks = [part for track in decision.tracks for part in partition_track(track, bounds)[0]]
        if not tracks:
            return None
        decision = decision.model_copy(update={"tracks": tracks})
        overrides_rules = self._rules <= set(correction.under)
        if decision.kind == "clear" and not overrides_rules:
            return None  # a person whom the rules hide could enter the area
        if decision.kind != "face":
            person = self._apply_region(decision)
        elif decision.hidden:
            person = self._apply_hide(decision)
        elif kept_person := self._apply_keep(decision, overrides_rules):
            person = kept_person
        else:
            logger.debug("a forced-hide rule overrides the keep of person %d", decision.id)
            return None
        person.set_user_verdict(decision.verdict)
        person.style = decision.style
        person.cover = decision.cover
        person.sticker = decision.sticker
        self._decision_ids[person.id] = decision.id
        return person

    def merge_kept_remainders(self) -> None:
        """Rejoin each kept person with the rest of their tracks, if the analysis keeps those."""
        for person, remainder in self._kept_remainders:
            present_count = sum(
                candidate is person or candidate is remainder for candidate in self._plan.people
            )
            if present_count == 2 and not (
                person.hidden or remainder.hidden or remainder.by == "user"
            ):
                self._merge_people([remainder], person, person.tracks + remainder.tracks)

    def _apply_region(self, decision: Person) -> Person:
        duplicates = (
            person
            for person in self._plan.people
            if person.kind == decision.kind and person.tracks == decision.tracks
        )
        region = next(duplicates, None)
        if region is None:
            region = self._merge_people([], self._add_person(decision), decision.tracks)
        region.placed, region.unsure = decision.placed, decision.unsure
        return region

    def _apply_hide(self, decision: Person) -> Person:
        """Hide the whole of each matched person, and the corrected boxes that match nobody."""
        config = self._config
        overlaps_by_track = [
            find_track_overlaps(track, self._plan, config) for track in decision.tracks
        ]
        overlaps = [overlap for track_overlaps in overlaps_by_track for overlap in track_overlaps]
        matched_people = self._match_hidden_face(overlaps)
        matched_ids = {person.id for person in matched_people}
        absorbed = {
            person.id: person
            for person in matched_people
            if not person.hidden or self._decision_ids.get(person.id, decision.id) == decision.id
        }
        # The other half of a split remains its own person, and a crossing kept box would lift the
        # mask, so both give up only the overlapping sections.
        split_half_ids = matched_ids - absorbed.keys()
        sections = [
            (overlap, pts_range)
            for overlap in overlaps
            if overlap.person.id in split_half_ids
            or not (overlap.person.hidden or overlap.person.id in absorbed)
            for pts_range, _ in overlap.iter_runs(config.min_hide_iou)
        ]
        tracks = [track for person in absorbed.values() for track in person.tracks]
        for track, track_overlaps in zip(decision.tracks, overlaps_by_track, strict=True):
            duplicate_ranges = [
                pts_range
                for overlap in track_overlaps
                if overlap.person.id in matched_ids
                for pts_range, _ in overlap.iter_runs(config.min_duplicate_iou)
            ]
            tracks += partition_track(track, duplicate_ranges)[1]
        extracted_tracks, emptied_people = self._extract_sections(sections)
        merged_people = [*absorbed.values(), *emptied_people]
        target = merged_people[0] if merged_people else self._add_person(decision)
        _propagate_forced_hide(
            target, [*merged_people, *(overlap.person for overlap, _ in sections)]
        )
        return self._merge_people(merged_people, target, tracks + extracted_tracks)

    def _match_hidden_face(self, overlaps: list[TrackOverlap]) -> list[Person]:
        """Return the people in `overlaps` who have the corrected face, rather than cross it."""
        config = self._config
        co_occurring_lengths: defaultdict[int, int] = defaultdict(int)  # by person id
        matching_lengths: defaultdict[int, int] = defaultdict(int)
        for overlap in overlaps:
            co_occurring_lengths[overlap.person.id] += compute_range_length(overlap.pts_range)
            for pts_range, _ in overlap.iter_runs(config.min_hide_iou):
                matching_lengths[overlap.person.id] += compute_range_length(pts_range)
        min_length = self._plan.source.to_pts_duration(config.min_hide_seconds)
        return [
            person
            for person in self._plan.people
            if person.id in co_occurring_lengths
            and matching_lengths[person.id]
            >= min(min_length, config.min_hide_fraction * co_occurring_lengths[person.id])
        ]

    def _apply_keep(self, decision: Person, overrides_rules: bool) -> Person | None:
        """Uncover only the sections that certainly have the face. Return None if a rule forbids."""
        config = self._config
        overlaps = [
            overlap
            for track in decision.tracks
            for overlap in find_track_overlaps(track, self._plan, config)
        ]
        if not overrides_rules and self._is_forced_hidden(overlaps):
            return None
        min_length = self._plan.source.to_pts_duration(config.min_keep_seconds)
        sections = [
            (overlap, pts_range)
            for overlap in overlaps
            for pts_range, mean_iou in overlap.iter_runs(config.min_keep_iou)
            if mean_iou > config.min_keep_mean_iou
            and (compute_range_length(pts_range) >= min_length or pts_range == overlap.pts_range)
        ]
        _, emptied_people = self._extract_sections(sections)
        target = emptied_people[0] if emptied_people else self._add_person(decision)
        origins = [overlap.person for overlap, _ in sections]
        _propagate_forced_hide(target, origins)
        self._kept_remainders += [(target, origin) for origin in origins if origin is not target]
        return self._merge_people(emptied_people, target, decision.tracks)

    def _is_forced_hidden(self, overlaps: list[TrackOverlap]) -> bool:
        """Return whether a rule hides any person in `overlaps` who may have the corrected face."""
        return HIDE_EVERYONE_RULE in self._rules or any(
            overlap.person.ordered_hidden and overlap.person.hidden
            for overlap in overlaps
            if any(overlap.iter_runs(self._config.min_hide_iou))
        )

    def _extract_sections(
        self, sections: _TrackSections
    ) -> tuple[list[list[Keyframe]], list[Person]]:
        """Remove `sections` from their people, and return them as tracks.

        Also returns the people who would have no track left. Those are unchanged.
        """
        ranges_by_track: defaultdict[int, list[PtsRange]] = defaultdict(list)
        for overlap, pts_range in sections:
            ranges_by_track[id(overlap.track)].append(pts_range)
        extracted_tracks, emptied_people = [], []
        for person in {overlap.person.id: overlap.person for overlap, _ in sections}.values():
            parts = [partition_track(track, ranges_by_track[id(track)]) for track in person.tracks]
            extracted_tracks += [track for inside, _ in parts for track in inside]
            if remaining_tracks := [track for _, outside in parts for track in outside]:
                person.tracks = remaining_tracks
            else:
                emptied_people.append(person)
        return extracted_tracks, emptied_people

    def _add_person(self, decision: Person) -> Person:
        is_id_used = any(person.id == decision.id for person in self._plan.people)
        person_id = self._plan.next_id if is_id_used else decision.id
        person = decision.model_copy(update={"id": person_id, "ordered_hidden": None})
        self._plan.people.append(person)
        return person

    def _merge_people(
        self, people: list[Person], target: Person, tracks: list[list[Keyframe]]
    ) -> Person:
        """Remove `people` other than `target` from the plan, and return `target` with `tracks`."""
        removed_ids = {person.id for person in people} - {target.id}
        self._plan.people = [person for person in self._plan.people if person.id not in removed_ids]
        target.tracks = sorted(tracks)
        return target


def _propagate_forced_hide(target: Person, origins: Iterable[Person]) -> None:
    """Make a `--hide` that matches any of `origins` match `target`, who has their tracks."""
    if any(origin.ordered_hidden for origin in origins):
        target.ordered_hidden = True
