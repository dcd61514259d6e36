import shutil

import pytest
from helpers import run_ffmpeg
from review_client import TIMEOUT_SECONDS
from scripted_analysis import make_person, patch_analysis, write_video

CHROMIUM_OFFLINE_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture
def scripted_people(monkeypatch):
    """Return the mutable result of every analysis: a subject, a close call and a passer-by.

    People in different files are grouped by id.
    """
    people = [
        make_person(0, "keep"),
        make_person(1, "hide", doubt="close hide"),
        make_person(2, "hide"),
    ]
    patch_analysis(monkeypatch, lambda: people)

    def group_by_id(appearances, settings, config):
        person_ids = {person_id for _, person_id in appearances}
        return [[key for key in appearances if key[1] == person_id] for person_id in person_ids]

    def extract_empty_appearances(media, source, people, settings):
        return ((person, None) for person in people)

    monkeypatch.setattr("blurguard.review.gallery.group_people", group_by_id)
    monkeypatch.setattr("blurguard.review.gallery.extract_appearances", extract_empty_appearances)
    return people


@pytest.fixture
def clip(tmp_path, scripted_people):
    (tmp_path / "clips").mkdir()
    return write_video(tmp_path / "clips" / "a.mp4")


@pytest.fixture
def clip_directory(clip):
    """Return a directory with a.mp4 and b.mp4, which have equal frames and different hashes."""
    run_ffmpeg("-i", clip, "-c", "copy", "-metadata", "title=b", clip.with_name("b.mp4"))
    return clip.parent


@pytest.fixture
def replace_clip(clip, scripted_people, tmp_path):
    """Return a function that atomically replaces `clip` with a video of the subject alone."""

    def replace_source():
        del scripted_people[1:]
        run_ffmpeg("-i", clip, "-vf", "negate", tmp_path / "new.mp4").replace(clip)

    return replace_source


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("needs Chromium")
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=TIMEOUT_SECONDS * 1000)
    with (
        api.sync_playwright() as playwright,
        playwright.chromium.launch(
            executable_path=chromium, args=CHROMIUM_OFFLINE_ARGUMENTS
        ) as browser,
    ):
        yield browser


@pytest.fixture
def open_page(browser):
    """Return a function that opens the page. A script error or an external request fails."""
    errors, contexts = [], []

    def open_new_page(client, **device_options):
        def check_request(request):
            if not request.url.startswith(client.url):
                errors.append(request.url)

        contexts.append(browser.new_context(**device_options))
        page = contexts[-1].new_page()
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", check_request)
        page.goto(client.url)
        return page

    yield open_new_page
    for context in contexts:
        context.close()
    assert errors == []
