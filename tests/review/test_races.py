"""Races between requests, background tasks and external changes.

The watcher threads never wake in these tests. Each test calls `check_for_changes` itself, and
injects the competing operation at the critical point, so that no outcome depends on timing.
"""

import logging
import os
from threading import Event

import pytest
from review_client import TIMEOUT_SECONDS, serve_review
from scripted_analysis import FACE_BOXES, edit_verdict_in_file

from blurguard.errors import UsageError
from blurguard.review.session import ReviewConfig

MANUAL_POLLING_CONFIG = ReviewConfig(poll_interval_seconds=3600)


@pytest.fixture
def client(clip):
    with serve_review(clip, config=MANUAL_POLLING_CONFIG) as client:
        yield client


@pytest.fixture
def file(client):
    return client.session.files[0]


def inject_before(monkeypatch, target, method_name, operation):
    """Call `operation()` before each call of the method `method_name` of `target`."""
    original_method = getattr(target, method_name)

    def call_after_operation(*args, **kwargs):
        operation()
        return original_method(*args, **kwargs)

    monkeypatch.setattr(target, method_name, call_after_operation)


def reopen_changed_files(client):
    client.session.check_for_changes()
    client.wait_until_idle()


def test_replaced_source_is_not_ready_until_it_has_been_reopened(
    client, file, replace_clip, monkeypatch, caplog
):
    def assert_opening():
        summary = client.get_summary()
        assert (summary["ready"], summary["status"], summary["error"]) == (False, "opening", None)
        assert client.get("gallery") == []

    caplog.set_level(logging.INFO, "blurguard.review")
    may_load = Event()
    inject_before(monkeypatch, file.editor, "load", lambda: may_load.wait(TIMEOUT_SECONDS))
    try:
        replace_clip()
        assert client.http.get("files/0").status_code == 400
        assert_opening()  # the watcher has not noticed yet
        file.refresh()  # as by a watcher that checked the source just before it was replaced
        assert_opening()
        client.session.check_for_changes()
        assert_opening()
    finally:
        may_load.set()
    assert client.wait_until_idle() == ["not rendered"]
    assert list(client.get_people()) == [1]
    assert "a.mp4: changed on disk, reopening it" in caplog.text


def test_frames_are_decoded_from_the_reopened_source_if_its_content_is_unchanged(client, clip):
    frame_before = client.http.get("files/0/frame?time=0").raise_for_status()
    os.utime(clip, (0, 0))
    reopen_changed_files(client)
    frame_after = client.http.get("files/0/frame?time=0").raise_for_status()
    assert frame_after.content == frame_before.content
    assert int(frame_after.headers["X-Revision"]) > int(frame_before.headers["X-Revision"])


def test_render_that_finishes_during_a_summary_is_not_reported_as_missing(
    client, file, monkeypatch
):
    may_render = Event()
    inject_before(monkeypatch, file.output, "render", lambda: may_render.wait(TIMEOUT_SECONDS))
    client.post("files/0/render")
    original_get_status = file.output.get_status

    def get_status_then_finish_render(snapshot):
        status = original_get_status(snapshot)
        may_render.set()
        assert file.tasks["render"].wait(TIMEOUT_SECONDS)
        return status

    monkeypatch.setattr(file.output, "get_status", get_status_then_finish_render)
    assert client.wait_until_idle() == ["rendered"]


def test_preview_that_finishes_after_its_source_was_replaced_is_not_served(
    client, file, replace_clip, monkeypatch
):
    preview_started, may_finish = Event(), Event()

    def write_preview_slowly(video, path, *_):
        path.touch()
        preview_started.set()
        may_finish.wait(TIMEOUT_SECONDS)

    monkeypatch.setattr("blurguard.review.file.write_preview", write_preview_slowly)
    client.post("files/0/preview")
    preview_task = file.tasks["preview"]
    try:
        assert preview_started.wait(TIMEOUT_SECONDS)
        replace_clip()
        reopen_changed_files(client)
    finally:
        may_finish.set()
    assert preview_task.wait(TIMEOUT_SECONDS)
    assert not client.get_summary()["playable"]
    assert client.http.get("files/0/preview").status_code == 404


@pytest.mark.parametrize("route", ["verdicts", "split"])
def test_edit_is_rejected_if_the_person_changes_after_validation(client, file, monkeypatch, route):
    def split_person():
        file.editor.edit(lambda plan: plan.split(3, 2.0))

    person = client.get_people()[3]
    bodies = {"verdicts": {"people": [person], "verdict": "keep"}, "split": person | {"time": 9000}}
    inject_before(monkeypatch, client.session.history, "execute", split_person)
    assert "has changed" in client.send_rejected_post(route, **bodies[route])
    verdicts = [person["verdict"] for person in client.get_people().values()]
    assert verdicts == ["keep", "hide", "hide", "hide"]


def test_box_is_rejected_if_the_source_is_replaced_during_tracking(
    client, file, replace_clip, monkeypatch
):
    def replace_and_reopen_source():
        replace_clip()
        reopen_changed_files(client)

    inject_before(monkeypatch, client.session.history, "execute", replace_and_reopen_source)
    clear_area = {"kind": "clear", "time": 0, "box": FACE_BOXES[2].tolist()}
    assert "has changed" in client.send_rejected_post("files/0/boxes", **clear_area)
    assert list(client.get_people()) == [1]


def test_undo_callback_does_not_discard_an_external_edit(client, file):
    undo_edit = file.editor.edit(lambda plan: plan.keep(3))
    edit_verdict_in_file(file.editor.plan_path, 1, "hide")
    with pytest.raises(UsageError, match="changed outside the page"):
        undo_edit()
    verdicts = [person["verdict"] for person in client.get_people().values()]
    assert verdicts == ["hide", "hide", "keep"]
