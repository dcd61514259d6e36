"""Routes that change verdicts, drawn boxes, render options and the cast, with undo and redo.

A plan can be replaced between a request's validation and its edit, so each edit resolves its
person again in the draft, under the editor's lock.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter
from fastapi.responses import Response
from pydantic import BaseModel, Field

from blurguard.detection.detector import load_face_detector
from blurguard.errors import UsageError
from blurguard.plan.plan import Plan, validate_box
from blurguard.plan.schema import MAX_COORDINATE_PX, Person, Verdict
from blurguard.recognition import enrollment, store
from blurguard.review import box_paths
from blurguard.review.editor import Command, PlanEditor, Snapshot
from blurguard.review.file import ReviewFile
from blurguard.review.images import decode_frame
from blurguard.review.routes.common import (
    FileDependency,
    PtsOffset,
    SessionDependency,
    get_file,
    make_state_response,
    run_request_task,
)
from blurguard.review.serialization import STALE_REQUEST_MESSAGE, format_title, resolve_person
from blurguard.review.session import ReviewSession
from blurguard.settings import Cover, Style
from blurguard.utils.geometry import Box
from blurguard.utils.text import format_count

MIN_BOX_SIDE_PX = 2
TRACKING_LABEL = "Following the box"
BOX_ACTION_LABELS = {
    "move": "Move",
    "pin": "Pin",
    "unpin": "Unpin",
    "start": "Set the start of",
    "end": "Set the end of",
    "accept": "Accept the path of",
    "delete": "Delete",
}

Coordinate = Annotated[float, Field(gt=-MAX_COORDINATE_PX, lt=MAX_COORDINATE_PX)]
BoxCoordinates = tuple[Coordinate, Coordinate, Coordinate, Coordinate]

router = APIRouter()


class PersonReference(BaseModel):
    """A person or a drawn box, as the page displayed it."""

    file: int
    id: int
    fingerprint: str

    def resolve(self, plan: Plan) -> Person:
        """Return this person in `plan`, or raise `UsageError` if the reference is stale."""
        return resolve_person(plan, self.id, self.fingerprint)


class VerdictRequest(BaseModel):
    people: list[PersonReference] = Field(min_length=1)
    verdict: Verdict
    # None leaves the person's override unchanged, and "default" removes it.
    style: Style | Literal["default"] | None = None
    cover: Cover | Literal["default"] | None = None


class SplitRequest(PersonReference):
    time: PtsOffset


class CastRequest(PersonReference):
    name: str
    same_person: bool = False  # confirms a merge into the cast member who has that name


class FindingRequest(BaseModel):
    key: str  # of the verification
    index: int


class RenderOptionsRequest(BaseModel):
    style: Style | None = None
    cover: Cover | None = None
    only_subjects: bool | None = None


class NewBoxRequest(BaseModel):
    kind: Literal["region", "clear"]
    time: PtsOffset
    box: BoxCoordinates


class BoxActionRequest(PersonReference):
    action: Literal["move", "pin", "unpin", "start", "end", "accept", "delete"]
    time: PtsOffset
    box: BoxCoordinates | None = None  # required by "move"


@router.post("/verdicts")
def set_verdicts(session: SessionDependency, body: VerdictRequest) -> Response:
    references_by_file: defaultdict[ReviewFile, list[PersonReference]] = defaultdict(list)
    titles = []
    for reference in body.people:
        file = get_file(reference.file, session)
        titles.append(format_title(reference.resolve(file.editor.refresh().plan)))
        references_by_file[file].append(reference)
    overrides = body.model_dump(include={"style", "cover"}, exclude_none=True)

    def apply_verdict(references: list[PersonReference], draft: Plan) -> None:
        for reference in references:
            person = reference.resolve(draft)
            (draft.keep if body.verdict == "keep" else draft.hide)(person.id)
            for name, value in overrides.items():
                setattr(person, name, None if value == "default" else value)

    file_count = len(references_by_file)
    scope = file.name if file_count == 1 else format_count(file_count, "file")
    override_text = "".join(f", {name} {value}" for name, value in overrides.items())
    label = f"{body.verdict.capitalize()} {titles[0]} in {scope}{override_text}"
    commands: list[tuple[PlanEditor, Command]] = [
        (file.editor, partial(file.editor.edit, partial(apply_verdict, references)))
        for file, references in references_by_file.items()
    ]
    return make_state_response(session, _execute_commands(session, label, commands))


@router.post("/split")
def split_person(session: SessionDependency, body: SplitRequest) -> Response:
    file = get_file(body.file, session)
    plan = file.editor.refresh().plan
    label = f"Split {format_title(body.resolve(plan))}"
    seconds = plan.source.to_seconds(plan.source.start + body.time)
    message = _execute_edit(
        session, file, label, lambda draft: draft.split(body.resolve(draft).id, seconds)
    )
    return make_state_response(session, f"{message} The later part is hidden.")


@router.post("/cast")
def add_to_cast(session: SessionDependency, body: CastRequest) -> Response:
    """Enroll the person, or respond with `existingName` if the name needs confirmation."""
    snapshot = get_file(body.file, session).editor.refresh()
    person = body.resolve(snapshot.plan)
    if (path := store.get_member_path(body.name)).exists() and not body.same_person:
        return make_state_response(session, existingName=store.load_member(path).name)
    detector = load_face_detector(snapshot.settings.models)
    crops = enrollment.enroll_from_plan(snapshot.source.media, snapshot.plan, person, detector)
    member = store.add_member(body.name, crops)
    return make_state_response(session, f"{member.name} is in the cast.")


@router.post("/files/{file_index}/findings")
def hide_finding(
    file: FileDependency, session: SessionDependency, body: FindingRequest
) -> Response:
    verification = file.output.verification
    if (
        not verification
        or verification.key != body.key
        or body.index not in verification.get_remaining_findings()
    ):
        raise UsageError("that finding is no longer there: check again")
    label = f"Hide the face at {verification.findings[body.index].start:.1f} s in {file.name}"
    command = partial(file.output.hide_finding, verification, body.index)
    return make_state_response(session, _execute_commands(session, label, [(file.editor, command)]))


@router.post("/render-options")
def set_render_options(session: SessionDependency, body: RenderOptionsRequest) -> Response:
    if not all(file.tasks["open"].is_finished for file in session.files):
        raise UsageError("the look can be changed once every file has been opened")
    editors = [file.editor for file in session.files if file.get_ready_snapshot()]
    commands: list[tuple[PlanEditor, Command]] = [
        (editor, partial(editor.set_render_options, body.style, body.cover, body.only_subjects))
        for editor in editors
    ]
    flag_labels = {True: "on", False: "off"}
    label = "Set " + ", ".join(
        f"{name.replace('_', ' ')} to {flag_labels.get(value, value)}"
        for name, value in body.model_dump(exclude_none=True).items()
    )
    return make_state_response(session, _execute_commands(session, label, commands))


@router.post("/files/{file_index}/boxes")
def add_box(file: FileDependency, session: SessionDependency, body: NewBoxRequest) -> Response:
    """Track and save a new box, and respond with its `id`."""
    snapshot, is_clear_area = file.editor.refresh(), body.kind == "clear"
    media, plan = snapshot.source.media, snapshot.plan
    pts, box = _find_frame_pts(snapshot, body.time), _require_valid_box(plan, body.box)
    with run_request_task(file, "track", TRACKING_LABEL) as on_progress:
        path = box_paths.track_new_box(media, plan, pts, box, is_clear_area, on_progress)
    region_ids = []

    def add_region(draft: Plan) -> None:
        if draft.source.sha256 != snapshot.source.sha256:  # replaced while the box was tracked
            raise UsageError(STALE_REQUEST_MESSAGE)
        verdict = "keep" if is_clear_area else "hide"
        region = draft.add_person(verdict=verdict, kind=body.kind, tracks=path.tracks)
        draft.reshape(region.id, *path)
        region_ids.append(region.id)

    label = "Draw a never-mask area" if is_clear_area else "Draw a box"
    message = _execute_edit(session, file, label, add_region)
    warning = " Any face inside it will show." if is_clear_area else _format_drift_warning(path)
    return make_state_response(session, message + warning, id=region_ids[0])


@router.post("/boxes")
def apply_box_action(session: SessionDependency, body: BoxActionRequest) -> Response:
    file = get_file(body.file, session)
    snapshot = file.editor.refresh()
    media, plan = snapshot.source.media, snapshot.plan
    region = body.resolve(plan)
    label = f"{BOX_ACTION_LABELS[body.action]} {format_title(region)}"
    if body.action == "delete":
        message = _execute_edit(
            session, file, label, lambda draft: draft.remove(body.resolve(draft).id)
        )
        return make_state_response(session, message)
    pts = _find_frame_pts(snapshot, body.time)
    with run_request_task(file, "track", TRACKING_LABEL) as on_progress:
        match body.action:
            case "move":
                box = _require_valid_box(plan, body.box)
                path = box_paths.move_box(media, plan, region, pts, box, on_progress)
            case "pin":
                path = box_paths.pin_box(region, pts)
            case "unpin":
                path = box_paths.unpin_box(media, plan, region, pts, on_progress)
            case "start":
                path = box_paths.trim_path(plan, region, pts, None)
            case "end":
                path = box_paths.trim_path(plan, region, None, pts)
            case "accept":
                path = box_paths.accept_path(region)
    message = _execute_edit(
        session, file, label, lambda draft: draft.reshape(body.resolve(draft).id, *path)
    )
    return make_state_response(session, message + _format_drift_warning(path))


@router.post("/undo")
def undo_edit(session: SessionDependency) -> Response:
    return make_state_response(session, f"Undone: {session.history.undo()}.")


@router.post("/redo")
def redo_edit(session: SessionDependency) -> Response:
    return make_state_response(session, f"Redone: {session.history.redo()}.")


def _execute_commands(
    session: ReviewSession, label: str, commands: list[tuple[PlanEditor, Command]]
) -> str:
    """Run `commands` as one history entry, and return the message for the status bar."""
    session.history.execute(label, commands)
    return f"Saved: {label}."


def _execute_edit(
    session: ReviewSession, file: ReviewFile, label: str, modify_plan: Callable[[Plan], object]
) -> str:
    command = partial(file.editor.edit, modify_plan)
    return _execute_commands(session, f"{label} in {file.name}", [(file.editor, command)])


def _format_drift_warning(path: box_paths.BoxPath) -> str:
    return " It may stray in the striped stretches: look at them." if path.unsure else ""


def _find_frame_pts(snapshot: Snapshot, pts_offset: int) -> int:
    """Return the pts of the frame displayed at `pts_offset`."""
    source = snapshot.plan.source
    return decode_frame(snapshot.source.media, min(source.start + pts_offset, source.end)).pts


def _require_valid_box(plan: Plan, box: Box | None) -> Box:
    if box is None or min(box[2] - box[0], box[3] - box[1]) < MIN_BOX_SIDE_PX:
        raise UsageError("the box is too small")
    validate_box(plan.source, box)
    return box
