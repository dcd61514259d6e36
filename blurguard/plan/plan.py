"""The public `Plan`: an analysis with the user's corrections applied, and methods to edit it."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, Self

from pydantic import PrivateAttr

from blurguard.errors import PlanError
from blurguard.plan.corrections import Correction, CorrectionStore, edit_store, read_store
from blurguard.plan.discovery import find_changed_plan_files, get_file_key
from blurguard.plan.edits import record_edits, record_file_edits, track_plan_file
from blurguard.plan.resolution import apply_corrections
from blurguard.plan.schema import Person, PlanContent, SourceInfo, Verdict
from blurguard.plan.storage import PlanFile, iter_json_chunks, read_plan, write_plan
from blurguard.plan.tracks import Keyframe, make_static_track, split_track
from blurguard.settings import Cover, PathLike, Style
from blurguard.utils.arguments import check_argument_types
from blurguard.utils.filesystem import is_file, resolve_path
from blurguard.utils.geometry import has_overlap


@dataclass(frozen=True)
class _UnsavedState:
    """What a plan holds that the correction store may not. Copies of the plan share it."""

    decision_times_ns: Mapping[int, int] = field(default_factory=dict)  # by person id
    discarded_tracks: Sequence[object] = ()  # of moved or removed regions, which a render may store
    corrections: Sequence[Correction] = ()  # already applied to the plan
    origin: Path | None = field(default=None, compare=False)  # the file that it was loaded from


class Plan(PlanContent):
    """An editable plan. An invalid edit raises `PlanError` and changes nothing.

    `save` records its edits in the source's correction store. A successful render records only its
    hides and new regions.
    """

    _unsaved: _UnsavedState = PrivateAttr(default_factory=_UnsavedState)

    def keep(self, id: int) -> None:
        """Leave the person with `id` visible."""
        self._set_verdict(self.person(id), "keep")

    def hide(
        self,
        id: int,
        style: Style | None = None,
        cover: Cover | None = None,
        sticker: PathLike | None = None,
    ) -> None:
        """Hide the person with `id`. `style`, `cover` and `sticker` (a PNG) override the run's."""
        person = self.person(id)
        validated = person.model_copy()  # an invalid value must leave `person` unchanged
        validated.verdict = "hide"
        validated.style = style or ("sticker" if sticker else person.style)
        validated.cover = cover or person.cover
        if not isinstance(sticker, str | os.PathLike | None):
            raise PlanError(f"sticker: must be a path, not {type(sticker).__name__}")
        validated.sticker = str(Path(sticker).absolute()) if sticker else person.sticker
        person.style = validated.style
        person.cover = validated.cover
        person.sticker = validated.sticker
        self._set_verdict(person, "hide")

    def _set_verdict(self, person: Person, verdict: Verdict) -> None:
        person.set_user_verdict(verdict)
        self._mark_decided(person, time.time_ns())

    def _mark_decided(self, person: Person, time_ns: int) -> None:
        decision_times_ns = {**self._unsaved.decision_times_ns, person.id: time_ns}
        self._unsaved = replace(self._unsaved, decision_times_ns=decision_times_ns)

    def add_person(self, **fields: Any) -> Person:
        """Add and return a `Person` with `fields` and the next free id."""
        person = Person(id=self.next_id, **fields)
        if message := self.model_copy(update={"people": [person]}).find_inconsistency():
            raise PlanError(message.removeprefix("people[0]."))
        self.people.append(person)
        if person.by == "user":
            self._mark_decided(person, time.time_ns())
        return person

    def add_region(
        self,
        box: Sequence[int],
        start: float = 0,
        end: float | None = None,
        style: Style | None = None,
    ) -> Person:
        """Add and return a region that hides `box` in `style`, from `start` to `end` seconds.

        `box` is `x1 y1 x2 y2` in pixels. `end` defaults to the end of the video.
        """
        track = _build_region_track(self.source, box, start, end)
        return self.add_person(verdict="hide", kind="region", style=style, tracks=[track])

    def add_clear_area(
        self, box: Sequence[int], start: float = 0, end: float | None = None
    ) -> Person:
        """Add and return an area that is never masked, so any face that enters it is visible.

        `box`, `start` and `end` are as for `add_region`.
        """
        track = _build_region_track(self.source, box, start, end)
        return self.add_person(verdict="keep", kind="clear", tracks=[track])

    def reshape(
        self,
        id: int,
        tracks: list[list[Keyframe]],
        placed: list[int] | None = None,
        unsure: list[tuple[int, int]] | None = None,
    ) -> None:
        """Replace `tracks`, `placed` and `unsure` of the region or clear area with `id`."""
        region = self._get_region(id)
        previous_tracks = region.tracks
        region.tracks, region.placed, region.unsure = tracks, placed or None, unsure or None
        self._discard_tracks(previous_tracks)
        self._set_verdict(region, region.verdict)

    def remove(self, id: int) -> None:
        """Delete the region or clear area with `id`, from every plan of this source."""
        region = self._get_region(id)
        self.people = [person for person in self.people if person is not region]
        self._discard_tracks(region.tracks)

    def _discard_tracks(self, tracks: list[list[Keyframe]]) -> None:
        discarded_tracks = (*self._unsaved.discarded_tracks, tracks)
        self._unsaved = replace(self._unsaved, discarded_tracks=discarded_tracks)

    def _get_region(self, id: int) -> Person:
        if (person := self.person(id)).kind == "face":
            raise PlanError(f"person {id} is a face, not a drawn box: keep or hide them instead")
        return person

    def split(self, id: int, seconds: float) -> Person:
        """Return a new, hidden person who takes the tracks of person `id` from `seconds` on."""
        person, pts = self.person(id), self.source.to_pts(seconds)
        if person.kind == "clear":
            raise PlanError(f"person {id} is a clear area, which cannot be split")
        halves = [split_track(track, pts) for track in person.tracks]
        heads = [head for head, _ in halves if head]
        tails = [tail for _, tail in halves if tail]
        if not heads or not tails:
            raise PlanError(f"person {id} does not appear on both sides of {seconds:.2f} s")
        person.tracks = heads
        # The first half's verdict is recorded too, but with time 0, so that it overrides no
        # correction that this plan has yet to apply.
        self._mark_decided(person, self._unsaved.decision_times_ns.get(id, 0))
        person.set_user_verdict(person.verdict)
        inherited_fields = person.model_dump(
            include={"kind", "style", "cover", "sticker", "leans", "ordered_hidden"}
        )
        return self.add_person(verdict="hide", tracks=tails, **inherited_fields)

    def clone(self) -> Self:
        """Return an independently editable copy. It shares the tracks, which edits only replace."""
        people = [person.model_copy() for person in self.people]
        provenance, source = self.stamp and self.stamp.model_copy(), self.source.model_copy()
        return self.model_copy(update={"people": people, "stamp": provenance, "source": source})

    def to_json(self) -> str:
        """Return the plan in its file format."""
        return "".join(iter_json_chunks(self))

    @classmethod
    @check_argument_types
    def load(cls, path: PathLike) -> Self:
        """Return the plan at `path` with all corrections applied. It writes nothing."""
        file = read_plan(Path(path))
        plan = cls.model_construct(**dict(file.content))
        plan._unsaved = _UnsavedState(origin=resolve_path(file.path))
        return plan._resolve(replace(file, content=plan))

    def resolve(self, source_path: Path | None = None) -> Self:
        """Return a copy with all corrections applied. It writes nothing.

        `source_path` is the source's path, if it has moved.
        """
        plan = self.clone()
        if source_path:
            plan.source.path = str(source_path.absolute())
        return plan._resolve()

    def _resolve(self, loaded_file: PlanFile | None = None) -> Self:
        store = read_store(self.source.sha256)
        stored_ids = {correction.id for correction in store.corrections}
        self.add_file_edits(store, loaded_file)
        self._merge_corrections(store)
        corrections = tuple(entry for entry in store.corrections if entry.id not in stored_ids)
        self._unsaved = replace(self._unsaved, corrections=corrections)
        return self

    def add_file_edits(self, store: CorrectionStore, loaded_file: PlanFile | None = None) -> None:
        """Add to `store` the manual edits in `loaded_file` and in the source's other plan files."""
        named_paths = [self._unsaved.origin] if self._unsaved.origin else []
        sha256, source_path = self.source.sha256, Path(self.source.path)
        files = find_changed_plan_files(store, sha256, source_path, named_paths, loaded_file)
        record_file_edits(store, files)

    @property
    def unsaved_corrections(self) -> Sequence[Correction]:
        """The corrections that `load` or `resolve` applied, but that the store does not hold."""
        return self._unsaved.corrections

    def _merge_corrections(self, store: CorrectionStore) -> list[str]:
        """Add this plan's edits to `store`, apply `store`, and return the new corrections' ids."""
        if message := self.find_inconsistency():  # or `save` would write an unreadable file
            raise PlanError(message)
        unsaved, now_ns = self._unsaved, time.time_ns()
        store.add(unsaved.corrections)
        recorded_ids = record_edits(
            self,
            store,
            # An assignment to a field has no time: a hide counts as newest, a keep as oldest.
            lambda person: now_ns if person.hidden else 0,
            now_ns,
            unsaved.decision_times_ns,
            unsaved.discarded_tracks,
        )
        apply_corrections(self, store)
        self._unsaved = _UnsavedState(origin=unsaved.origin)
        return recorded_ids

    def sync_corrections(self) -> list[str]:
        """Record all of this plan's edits, and apply the corrections made elsewhere, in place.

        Returns the ids of the corrections that its edits made.
        """
        with edit_store(self.source.sha256) as store:
            self.add_file_edits(store)
            return self._merge_corrections(store)

    @check_argument_types
    def save(self, path: PathLike) -> None:
        """Sync the corrections, and write the plan to `path` atomically."""
        path, sha256 = Path(path), self.source.sha256
        if is_file(path) and get_file_key(path) not in read_store(sha256).files:
            with suppress(PlanError):
                self.load(path).sync_corrections()  # the manual edits in the replaced file
        self.sync_corrections()  # in its own transaction, so a failed write loses no correction
        with edit_store(sha256) as store:
            self.add_file_edits(store)
            track_plan_file(store, path, write_plan(self, path), self.stamp)


def validate_box(source: SourceInfo, box: Sequence[float]) -> None:
    """Raise `PlanError` unless `box` is a valid `x1 y1 x2 y2` that intersects `source`'s frame."""
    coordinates = list(box) if hasattr(box, "__len__") else []
    if len(coordinates) != 4 or not all(isinstance(value, Real) for value in coordinates):
        raise PlanError("box: must be four numbers, x1 y1 x2 y2")
    x1, y1, x2, y2 = coordinates
    if not (x1 < x2 and y1 < y2):
        raise PlanError("box: must be x1 y1 x2 y2 with x1 < x2 and y1 < y2")
    if not has_overlap(coordinates, (0, 0, *source.size)):
        raise PlanError(f"box: {coordinates} is off the {source.width}x{source.height} picture")


def _build_region_track(
    source: SourceInfo, box: Sequence[int], start: float, end: float | None
) -> list[Keyframe]:
    """Return a static track. It must intersect the frame and the video, but may exceed both."""
    validate_box(source, box)
    first_pts = source.to_pts(start)
    last_pts = source.end if end is None else source.to_pts(end)
    if end is not None and end < start:
        raise PlanError(f"end: {end} s is before the start, {start} s")
    if start > source.duration or (end is not None and end < 0):
        interval = f"{start} s on" if end is None else f"{start} to {end} s"
        raise PlanError(f"{interval} is outside the video, which lasts {source.duration:.2f} s")
    return make_static_track(box, first_pts, last_pts)
