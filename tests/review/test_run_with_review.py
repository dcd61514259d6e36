"""`run --review` opens the page only if a file needs review, and before it writes any output."""

from threading import Thread

from review_client import ReviewClient
from scripted_analysis import ALL_FRAMES, measure_visible_frames

from blurguard import Settings
from blurguard.batch.discovery import discover_jobs
from blurguard.cli.review_runner import run_with_review


def test_page_is_not_opened_if_no_file_needs_review(clip_directory, scripted_people, monkeypatch):
    del scripted_people[1]
    served_sessions = []
    monkeypatch.setattr("blurguard.cli.review_runner.serve_review_page", served_sessions.append)
    results = run_with_review(discover_jobs([clip_directory], None, "auto"), Settings())
    assert [result.status for result in results] == ["done", "done"]
    assert served_sessions == []


def test_page_opens_before_output_and_its_edits_are_rendered(clip_directory, monkeypatch, capsys):
    (clip_directory / "empty.mp4").touch()
    jobs = discover_jobs([clip_directory], None, "auto")
    output_existed = []

    def simulate_user(url):
        client = ReviewClient(url)
        try:
            client.wait_until_idle()
            output_existed.append(jobs[0].output.parent.exists())
            client.post("verdicts", people=[client.get_people()[2]], verdict="keep")
            client.post("render-options", style="solid")
        finally:
            client.post("render")
            client.http.close()

    monkeypatch.setattr(
        "webbrowser.open", lambda url: Thread(target=simulate_user, args=[url]).start()
    )
    results = run_with_review(jobs, Settings())
    assert output_existed == [False]
    assert [result.status for result in results] == ["done", "done", "failed"]
    assert "render" not in results[0].seconds  # the page's output was not rendered again
    visible_frames = measure_visible_frames(jobs[0].source, jobs[0].output)
    assert visible_frames == [set(ALL_FRAMES), set(ALL_FRAMES), set()]
    assert capsys.readouterr().out == ""  # stdout is reserved for `--json`
