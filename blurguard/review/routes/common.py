"""Dependencies, parameter types and response helpers that all routes share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.responses import Response
from pydantic import Field

from blurguard.errors import Cancelled, UsageError
from blurguard.progress import FractionCallback
from blurguard.review.file import ReviewFile, Task, TaskKind
from blurguard.review.session import ReviewSession

MAX_JAVASCRIPT_INTEGER = 2**53 - 1  # Number.MAX_SAFE_INTEGER
PtsOffset = Annotated[int, Field(ge=0, le=MAX_JAVASCRIPT_INTEGER)]  # from the first frame


def _get_session(request: Request) -> ReviewSession:
    return request.app.state.session


SessionDependency = Annotated[ReviewSession, Depends(_get_session)]


def get_file(file_index: int, session: SessionDependency) -> ReviewFile:
    """Return the file at `file_index`, or respond with 404."""
    if not 0 <= file_index < len(session.files):
        raise HTTPException(404)
    return session.files[file_index]


FileDependency = Annotated[ReviewFile, Depends(get_file)]


def make_json_response(content: object, status_code: int = 200) -> Response:
    """Return `content` as JSON escaped to ASCII, as a file name need not be valid Unicode."""
    text = json.dumps(content, separators=(",", ":"))
    return Response(text, status_code, media_type="application/json")


def make_state_response(session: ReviewSession, message: str = "", **fields: object) -> Response:
    """Return the response to a POST: a `message` for the status bar, the state, and `fields`."""
    return make_json_response({"message": message, "state": session.summarize(), **fields})


@contextmanager
def run_request_task(file: ReviewFile, kind: TaskKind, label: str) -> Iterator[FractionCallback]:
    """Yield the progress callback for work inside a request.

    The page shows the task, and can cancel it, only from its first progress report.
    """
    task = Task()

    def report_fraction(fraction: float) -> None:
        file.register_task(kind, task)
        task.make_reporter(label)(fraction)

    try:
        yield report_fraction
    except Cancelled:
        raise UsageError(f"{label} was cancelled") from None
    finally:
        task.finish()
