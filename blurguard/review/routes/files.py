"""Routes that read the session's files, and that start or cancel background tasks on them."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import FileResponse, Response

from blurguard.review.images import render_clip
from blurguard.review.routes.common import (
    FileDependency,
    PtsOffset,
    SessionDependency,
    make_json_response,
    make_state_response,
    run_request_task,
)
from blurguard.review.serialization import resolve_person, serialize_findings, serialize_tracks

router = APIRouter()


@router.get("/state")
def get_state(session: SessionDependency) -> Response:
    return make_json_response(session.summarize())


@router.get("/gallery")
def get_gallery(session: SessionDependency) -> Response:
    return make_json_response(session.gallery.list_cards())


@router.get("/files/{file_index}")
def get_file_detail(file: FileDependency) -> Response:
    snapshot, verification = file.editor.refresh(), file.output.verification
    plan, source = snapshot.plan, snapshot.plan.source
    findings = verification.get_remaining_findings() if verification else {}
    return make_json_response(
        {
            "index": file.index,
            "size": source.size,
            "aspect": source.width * snapshot.source.media.pixel_aspect / source.height,
            "secondsPerPts": source.time_base[0] / source.time_base[1],
            "endTime": source.end - source.start,
            "cuts": [cut - source.start for cut in plan.cuts],
            "people": file.serialize_people(snapshot),
            "findings": serialize_findings(plan, findings),
        }
    )


@router.get("/files/{file_index}/tracks")
def get_tracks(file: FileDependency, start: PtsOffset, end: PtsOffset) -> Response:
    return make_json_response(serialize_tracks(file.editor.refresh().plan, start, end))


@router.get("/files/{file_index}/frame")
def get_frame(
    file: FileDependency,
    session: SessionDependency,
    time: PtsOffset,
    step: Annotated[int, Query(ge=-1, le=1)] = 0,
    masks: bool = True,
) -> Response:
    """Return a JPEG, with the frame's exact time and the plan's revision in its headers."""
    snapshot = file.editor.refresh()
    pts_offset = min(time, snapshot.plan.source.end - snapshot.plan.source.start)
    with run_request_task(file, "frame", "Trying removal") as on_progress:
        frame = session.frame_renderer.render(snapshot, pts_offset, step, masks, on_progress)
    headers = {"X-Time": str(frame.pts_offset), "X-Revision": str(snapshot.revision)}
    return Response(frame.jpeg, headers=headers, media_type="image/jpeg")


@router.get("/files/{file_index}/people/{person_id}/{fingerprint}/thumbnail")
def get_thumbnail(file: FileDependency, person_id: int, fingerprint: str) -> Response:
    snapshot = file.editor.refresh()
    person = resolve_person(snapshot.plan, person_id, fingerprint)
    return _make_jpeg_response(file.thumbnails.get_jpeg(snapshot, person))


@router.get("/files/{file_index}/people/{person_id}/{fingerprint}/clip")
def get_clip(file: FileDependency, person_id: int, fingerprint: str) -> Response:
    snapshot = file.editor.refresh()
    person = resolve_person(snapshot.plan, person_id, fingerprint)
    return _make_jpeg_response(render_clip(snapshot, person))


@router.get("/files/{file_index}/preview")
def get_preview(file: FileDependency) -> Response:
    if not (path := file.get_preview_path()):
        raise HTTPException(404)
    return FileResponse(path, media_type="video/mp4")


@router.post("/files/{file_index}/preview")
def start_preview(file: FileDependency, session: SessionDependency) -> Response:
    session.start_preview(file)
    return make_state_response(session)


@router.post("/files/{file_index}/render")
def start_render(file: FileDependency, session: SessionDependency) -> Response:
    session.start_render(file)
    return make_state_response(session)


@router.post("/files/{file_index}/verify")
def start_verification(file: FileDependency, session: SessionDependency) -> Response:
    session.start_render(file, verify=True)
    return make_state_response(session)


@router.post("/render")
def start_render_all(session: SessionDependency) -> Response:
    session.start_render_all()
    return make_state_response(session)


@router.post("/cancel")
def cancel_tasks(session: SessionDependency) -> Response:
    session.cancel_tasks({"render", "track", "frame"})
    return make_state_response(session, "Cancelled. Nothing half-written is left.")


def _make_jpeg_response(jpeg: bytes | None) -> Response:
    return Response(jpeg, 200 if jpeg else 404, media_type="image/jpeg")
