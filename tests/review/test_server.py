"""The review server's access checks, edits and status reports."""

import mimetypes
import shutil
from threading import Event

import pytest
from review_client import TIMEOUT_SECONDS, serve_review, wait_until
from scripted_analysis import ALL_FRAMES, FACE_BOXES, edit_verdict_in_file, measure_visible_frames

import blurguard
from blurguard import Plan, Settings
from blurguard.media.source import hash_source, open_media
from blurguard.pipeline.saved_options import save_options
from blurguard.review.output import ReviewOutput

ALWAYS_VISIBLE, NEVER_VISIBLE = set(ALL_FRAMES), set()


def test_server_accepts_only_same_origin_requests_with_the_token(clip, data_directory):
    mimetypes.add_type("text/plain", ".js")  # as the Windows registry may
    with serve_review(clip) as client:
        http, root_url = client.http, client.url.rsplit("/", 2)[0]
        assert root_url.startswith("http://127.0.0.1:")
        assert "default-src 'self'" in http.get("").headers["content-security-policy"]
        assert http.get("app.js").headers["content-type"].startswith("text/javascript")
        client.post("files/0/preview")
        wait_until(lambda: client.get_summary()["playable"])
        assert http.get("files/0/preview", headers={"Range": "bytes=0-9"}).status_code == 206
        responses = [
            http.get(f"{root_url}/"),
            http.get(f"{root_url}/wrong/state"),
            http.get("state", headers={"Host": "example.test"}),
            http.post("undo", headers={"Origin": "http://example.test"}),
        ]
        assert [response.status_code for response in responses] == [403] * 4
        for path in ("files/1", "files/-1", "%2e%2e/server.py", "docs"):
            assert http.get(path).status_code == 404
        box_outside_frame = {"kind": "region", "time": 0, "box": [900, 0, 950, 50]}
        assert "off the" in client.send_rejected_post("files/0/boxes", **box_outside_frame)
    assert not list((data_directory / "previews").iterdir())


def test_status_follows_runs_manual_edits_and_replaced_files(clip, replace_clip):
    with serve_review(clip) as client:
        (result,) = blurguard.process(clip)
        wait_until(lambda: client.wait_until_idle() == ["rendered"])
        valid_json = result.plan.read_text()
        result.plan.write_text(valid_json[:-9])
        assert "not a valid plan" in wait_until(lambda: client.get_summary()["error"])
        result.plan.write_text(valid_json)
        edit_verdict_in_file(result.plan, 3, "keep")
        wait_until(lambda: client.wait_until_idle() == ["out of date"])
        assert client.get_summary()["visibleCount"] == 2

        blurguard.process(clip, None, Settings(everyone=True))
        wait_until(
            lambda: (
                client.get_summary()["visibleCount"] == 0
                and client.wait_until_idle() == ["rendered"]
            )
        )
        shutil.copy(clip, result.output)
        assert "not a file that we wrote" in wait_until(lambda: client.get_summary()["error"])
        result.output.unlink()
        assert client.wait_until_idle() == ["not rendered"]

        replace_clip()
        wait_until(
            lambda: client.get_summary()["ready"] and client.get_summary()["hiddenCount"] == 0
        )
        assert list(client.get_people()) == [1]


def test_verdict_with_a_stale_fingerprint_is_rejected(clip):
    with serve_review(clip) as client:
        stale_person = client.get_people()[3]
        client.post("split", time=15000, **stale_person)
        error = client.send_rejected_post("verdicts", people=[stale_person], verdict="keep")
        assert "has changed" in error


def test_undo_and_redo_update_the_store_and_stop_at_an_external_edit(clip):
    def list_verdicts():
        return [person.verdict for person in blurguard.analyze(clip).people]

    with serve_review(clip) as client:
        for person_id, verdict in ((1, "hide"), (3, "keep")):
            client.post("verdicts", people=[client.get_people()[person_id]], verdict=verdict)
        blurguard.process(clip)  # rewrites the plan file with the same content
        for _ in range(2):
            client.post("undo")
        assert list_verdicts() == ["keep", "hide", "hide"]
        assert client.post("redo")["state"]["redoLabel"] == "Keep Person 3 in a.mp4"
        edit_verdict_in_file(client.session.files[0].editor.plan_path, 2, "keep")
        assert "nothing to undo" in client.send_rejected_post("undo")
        assert list_verdicts() == ["hide", "keep", "hide"]


def test_render_options_are_saved_and_explicit_options_override_them(clip):
    save_options(hash_source(clip), Settings(only_subjects=True))
    with serve_review(clip) as client:
        client.post("render-options", style="solid")
    with serve_review(clip) as client:
        client.post("files/0/render")
        assert client.wait_until_idle() == ["rendered"]
    saved_settings = Settings(style="solid", only_subjects=True)
    assert blurguard.process(clip, None, saved_settings)[0].status == "skipped"
    with serve_review(clip, style="blur") as client:
        expected_options = {"style": "blur", "cover": "head", "only_subjects": True}
        assert client.get_summary()["renderOptions"] == expected_options


def test_render_all_can_be_cancelled_and_reports_a_failed_file(clip_directory, monkeypatch):
    render_started, cancel_sent = Event(), Event()
    original_render = ReviewOutput.render

    def render_after_cancel(self, on_progress):
        render_started.set()
        cancel_sent.wait(TIMEOUT_SECONDS)
        original_render(self, on_progress)

    monkeypatch.setattr(ReviewOutput, "render", render_after_cancel)
    with serve_review(clip_directory) as client:
        assert client.post("render")["state"]["batch"] == {"finishedCount": 0, "totalCount": 2}
        render_started.wait(TIMEOUT_SECONDS)
        client.post("cancel")
        cancel_sent.set()
        assert client.wait_until_idle() == ["not rendered"] * 2
        output_directory = clip_directory.with_name("clips.blurguard")
        assert not list(output_directory.glob("*"))
        (output_directory / "a.mp4").mkdir(parents=True)
        client.post("render")
        assert client.wait_until_idle() == ["failed", "rendered"]
    visible_frames = measure_visible_frames(clip_directory / "b.mp4", output_directory / "b.mp4")
    assert visible_frames == [ALWAYS_VISIBLE, NEVER_VISIBLE, NEVER_VISIBLE]


@pytest.mark.parametrize(("frame_index", "visible_frames"), [(9, range(10, 30)), (10, range(10))])
def test_box_drawn_next_to_a_cut_stays_in_its_shot(clip, tmp_path, frame_index, visible_frames):
    timestamps = [frame.pts for frame in open_media(clip).iter_frames()]
    plan = blurguard.analyze(clip)
    plan.cuts = [timestamps[10]]
    plan.save(tmp_path / "plan.json")
    with serve_review(tmp_path / "plan.json") as client:
        box = FACE_BOXES[0].tolist()
        client.post("files/0/boxes", kind="region", time=timestamps[frame_index], box=box)
    output = blurguard.render(Plan.load(tmp_path / "plan.json")).output
    assert measure_visible_frames(clip, output)[0] == set(visible_frames)
