"""The review page, end to end in headless Chromium."""

import base64

import cv2
import numpy as np
import pytest
from helpers import (
    PASSER_BY_BOXES,
    SUBJECT_BOX,
    build_empty_plan,
    compute_psnr,
    measure_detail_retention,
    read_frames,
    run_ffmpeg,
    write_rotated_copy,
)
from playwright.sync_api import expect
from review_client import serve_review, wait_until
from scripted_analysis import (
    ALL_FRAMES,
    FACE_BOXES,
    FRAME_SIZE_PX,
    edit_verdict_in_file,
    measure_visible_frames,
)

import blurguard
from blurguard import Plan
from blurguard.media.source import open_media
from blurguard.recognition import store

ALWAYS_VISIBLE, NEVER_VISIBLE = set(ALL_FRAMES), set()
PHONE_OPTIONS = {"viewport": {"width": 320, "height": 640}, "has_touch": True, "is_mobile": True}


def read_rendered_frame(page):
    """Return the displayed BGR frame, once it has been rendered from the current plan."""
    expect(page.locator("#viewport")).to_have_attribute("data-frame-state", "rendered")
    data_url = page.locator("#frame").evaluate("canvas => canvas.toDataURL()")
    png = base64.b64decode(data_url.split(",")[1])
    return cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR)


def to_page_box(page, box, frame_size=FRAME_SIZE_PX):
    """Return `box`, given in source pixels, in the page's coordinates."""
    page.locator("#viewport").scroll_into_view_if_needed()
    bounds = page.locator("#viewport").bounding_box()
    return (
        np.multiply(box, bounds["width"] / frame_size[0]) + (bounds["x"], bounds["y"]) * 2
    ).tolist()


def drag_mouse(page, box):
    x1, y1, x2, y2 = to_page_box(page, box)
    page.mouse.move(x1, y1)
    page.mouse.down()
    page.mouse.move(x2, y2, steps=3)
    page.mouse.up()


def drag_touch(page, box):
    x1, y1, x2, y2 = to_page_box(page, box)
    cdp_session = page.context.new_cdp_session(page)
    for step, (x, y) in enumerate(np.linspace((x1, y1), (x2, y2), 6).tolist()):
        event_type = "touchMove" if step else "touchStart"
        cdp_session.send(
            "Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [{"x": x, "y": y}]}
        )
    cdp_session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def assert_message(page, text):
    expect(page.locator("#message")).to_contain_text(text)


def test_directory_is_reviewed_and_rendered_from_the_overview(open_page, clip_directory):
    markup_name = "<img src=x onerror=alert(1)>.mp4"
    (clip_directory / markup_name).touch()
    with serve_review(clip_directory) as client:
        wait_until(lambda: len(client.get("gallery")) == 2)
        page = open_page(client)
        expect(page.locator("#visible h2")).to_contain_text("1 person stays visible")
        expect(page.locator("#visible .members a")).to_have_text(["a.mp4", "b.mp4"])
        expect(page.locator("#crowd .card")).to_have_count(0)
        expect(page.locator("#files b").first).to_have_text(markup_name)
        expect(page.locator("#files").get_by_text("Needs review")).to_have_count(2)

        page.locator("#close-calls").get_by_text("Keep everywhere").click()
        expect(page.locator("#visible h2")).to_contain_text("2 people stay visible")
        page.locator("#visible").get_by_text("Hide everywhere").first.click()
        expect(page.locator("#visible h2")).to_contain_text("1 person stays visible")
        page.click("#render-all")
        expect(page.locator("#files .status")).to_have_text(["Failed", "Rendered", "Rendered"])
        for file in client.session.files[1:]:
            visible_frames = measure_visible_frames(file.editor.job.source, file.editor.job.output)
            assert visible_frames == [NEVER_VISIBLE, ALWAYS_VISIBLE, NEVER_VISIBLE]

        page.click("#undo")
        assert_message(page, "Undone: Hide Person 1 in 2 files")
        expect(page.locator("#files [data-status='out of date']")).to_have_count(2)
        page.click("#redo")
        assert_message(page, "Redone: Hide Person 1 in 2 files")
        expect(page.locator("#files [data-status=rendered]")).to_have_count(2)
        page.locator("#visible .members a").first.click()
        expect(page.locator("#file h2")).to_have_text("a.mp4")
        expect(page.locator("#failures")).to_contain_text(markup_name)


def test_keep_everywhere_is_disabled_until_every_thumbnail_has_loaded(open_page, clip_directory):
    with serve_review(clip_directory) as client:
        wait_until(lambda: len(client.get("gallery")) == 2)
        page = open_page(client)
        page.route("**/files/1/people/2/*/thumbnail", lambda route: route.abort())
        page.reload()
        expect(page.locator("#visible").get_by_text("Keep everywhere")).to_be_enabled()
        expect(page.locator("#close-calls").get_by_text("Keep everywhere")).to_be_disabled()
        page.locator("#close-calls h3").click()
        page.keyboard.press("k")
        assert_message(page, "Wait until every face")
        assert client.get_people(1)[2]["verdict"] == "hide"


def test_paused_frame_matches_the_output_and_follows_external_edits(open_page, clip):
    with serve_review(clip) as client:
        page = open_page(client)
        page.locator("#render-options").get_by_label("Style").select_option("pixelate")
        assert_message(page, "style to pixelate")
        page.keyboard.press("r")
        expect(page.locator("#output-path")).to_be_visible()
        editor = client.session.files[0].editor
        source_frame, output_frame = read_frames(clip)[0], read_frames(editor.job.output)[0]
        assert (
            compute_psnr(read_rendered_frame(page), output_frame)
            > 35
            > compute_psnr(source_frame, output_frame) + 10
        )

        edit_verdict_in_file(editor.plan_path, 1, "hide")
        expect(page.locator("#file .status")).to_have_text("Out of date")
        expect(page.locator("#output-path")).to_be_hidden()
        assert (
            measure_detail_retention(source_frame, read_rendered_frame(page), FACE_BOXES[0]) < 0.3
        )

        second_page = open_page(client)
        expect(second_page.locator("#render-options").get_by_label("Style")).to_have_value(
            "pixelate"
        )
        second_page.locator("#close-calls [data-action=keep]").click()
        expect(page.locator("#visible [data-key='0/2']")).to_contain_text("Visible")
        assert (
            measure_detail_retention(source_frame, read_rendered_frame(page), FACE_BOXES[1]) > 0.8
        )


def test_shortcuts_work_after_a_dropdown_and_a_double_click_acts_once(open_page, clip):
    with serve_review(clip) as client:
        page = open_page(client)
        card = page.locator("[data-key='0/2']")
        card.locator(".thumbnail").hover()
        expect(card.locator(".clip")).to_have_js_property("naturalWidth", 16 * 160)
        card.locator("h3").click()
        card.get_by_label("Style").focus()
        card.get_by_label("Style").select_option("solid")
        assert_message(page, "style solid")
        page.keyboard.press("k")
        assert_message(page, "Keep Person 2")
        for key in ("ArrowUp", *"hss"):
            page.keyboard.press(key)
        assert_message(page, "Hide Person 1 in a.mp4, style pixelate")
        page.dblclick("#undo", delay=30)
        page.keyboard.press("x")  # queued behind the second undo, if there is one
        assert_message(page, "Split Person 1")
        assert client.get_people()[1]["style"] == "blur"


def test_drawn_box_can_be_pinned_moved_resized_trimmed_and_deleted_after_reload(open_page, clip):
    with serve_review(clip, style="solid") as client:
        page = open_page(client)
        source_frame = read_rendered_frame(page)
        drag_mouse(page, FACE_BOXES[0])
        assert_message(page, "Draw a box")
        assert (
            measure_detail_retention(source_frame, read_rendered_frame(page), FACE_BOXES[0]) < 0.1
        )

        def read_box_track():
            return Plan.load(client.session.files[0].editor.plan_path).person(4).tracks[0]

        page.reload()
        page.locator("#boxes h3").click()
        page.click("[data-action=pin]")
        assert_message(page, "Pin Box 4")
        read_rendered_frame(page)
        drag_mouse(page, (48, 50, 96, 50))
        assert_message(page, "Move Box 4")
        assert read_box_track()[0][1:] == pytest.approx(FACE_BOXES[0] + (48, 0, 48, 0), abs=1)
        assert (
            measure_detail_retention(source_frame, read_rendered_frame(page), FACE_BOXES[0]) > 0.8
        )
        drag_mouse(page, (115, 71, 115, 81))
        wait_until(lambda: read_box_track()[0][4] == pytest.approx(80, abs=1))
        expect(page.locator("#viewport")).not_to_have_class("saving")

        timestamps = [frame.pts for frame in open_media(clip).iter_frames()]
        for frame_index, action in ((5, "start"), (20, "end")):
            page.locator("#seek").fill(str(timestamps[frame_index]))
            expect(page.locator("#viewport")).to_have_attribute(
                "data-time", str(timestamps[frame_index])
            )
            page.click(f"[data-action={action}]")
            assert_message(page, f"the {action}")
        assert [keyframe[0] for keyframe in read_box_track()] == [timestamps[5], timestamps[20]]
        page.keyboard.press("Delete")
        expect(page.locator("#boxes")).to_be_hidden()
    assert [person.kind for person in blurguard.analyze(clip).people] == ["face"] * 3


def test_never_mask_area_needs_confirmation_and_exposes_faces(open_page, clip):
    with serve_review(clip) as client:
        page = open_page(client)
        read_rendered_frame(page)
        page.get_by_text("Never mask an area").click()
        drag_mouse(page, FACE_BOXES[2])
        expect(page.locator("#drawing")).to_contain_text("any face that enters this area will show")
        assert len(client.get_people()) == 3
        page.get_by_text("Let faces here show").click()
        expect(page.locator("#visible [data-key='0/3']")).to_contain_text("shows inside")
        assert (
            measure_detail_retention(read_frames(clip)[0], read_rendered_frame(page), FACE_BOXES[2])
            > 0.8
        )


def test_touch_drag_saves_nothing_and_controls_fit_a_phone_screen(open_page, clip_directory):
    find_overflowing_controls = """() => [...document.querySelectorAll("button, select, input, a")]
        .map((control) => control.getBoundingClientRect())
        .filter((bounds) => bounds.left < 0 || bounds.right > 320)"""
    (clip_directory / "a.mp4").rename(clip_directory / f"{'a' * 90}.mp4")
    with serve_review(clip_directory) as client:
        page = open_page(client, **PHONE_OPTIONS)
        expect(page.locator("#close-calls .card")).to_have_count(1)
        assert page.evaluate(find_overflowing_controls) == []
        page.locator("#files a").first.tap()
        read_rendered_frame(page)
        drag_touch(page, (20, 90, 60, 10))
        page.get_by_text("Hide something").click()
        expect(page.locator("#drawing")).to_contain_text("Drag on the picture")
        drag_touch(page, FACE_BOXES[0])
        expect(page.get_by_text("Save the box")).to_be_visible()
        assert len(client.get_people()) == 3
        page.get_by_text("Save the box").click()
        expect(page.locator("#boxes .card")).to_have_count(1)
        assert page.evaluate(find_overflowing_controls) == []


def test_stepping_shows_each_frame_of_rotated_vfr_prores_once(open_page, clip, tmp_path):
    vfr_options = ["-vf", "select='lt(n,4)+not(mod(n,13))'", "-vsync", "vfr", "-c:v", "prores_aw"]
    source = write_rotated_copy(
        run_ffmpeg("-i", clip, *vfr_options, tmp_path / "unrotated.mov"), tmp_path / "a.mov", 90
    )
    timestamps = [frame.pts for frame in open_media(source).iter_frames()]
    plan = build_empty_plan(source)
    plan.add_region((2, 2, 20, 20), 1.3, 1.3, "solid")
    plan.save(tmp_path / "plan.json")
    with serve_review(tmp_path / "plan.json") as client:
        page = open_page(client)
        read_rendered_frame(page)
        for press_index, frame_index in enumerate((1, 2, 3, 4, 5, 4, 3, 2, 1, 0)):
            page.keyboard.press("ArrowRight" if press_index < 5 else "ArrowLeft")
            expect(page.locator("#viewport")).to_have_attribute(
                "data-time", str(timestamps[frame_index])
            )
            assert (read_rendered_frame(page)[10, 10, 0] < 64) == (frame_index == 4)
        page.click("#play")
        expect(page.locator("#viewport")).to_have_attribute("data-time", str(timestamps[-1]))
        assert read_rendered_frame(page).shape[:2] == FRAME_SIZE_PX


def test_finding_can_be_hidden_and_a_cast_merge_needs_confirmation(open_page, short_clip, tmp_path):
    plan = build_empty_plan(run_ffmpeg("-i", short_clip, "-frames:v", 1, tmp_path / "a.png"))
    for verdict, box in (
        ("keep", SUBJECT_BOX),
        ("hide", PASSER_BY_BOXES[1]),
        ("hide", PASSER_BY_BOXES[2]),
    ):
        plan.add_person(verdict=verdict, by="model", tracks=[[(0, *box)]])
    # A disabled region over the unlisted passer-by must not suppress the finding.
    plan.add_person(verdict="keep", kind="region", tracks=[[(0, 0, 180, 90, 260)]])
    plan.save(tmp_path / "plan.json")
    with serve_review(tmp_path / "plan.json") as client:
        page = open_page(client)
        read_rendered_frame(page)
        page.click("#verify")
        expect(page.locator("#findings li")).to_have_count(1)
        x1, y1, x2, y2 = to_page_box(page, PASSER_BY_BOXES[0], (640, 360))
        outline = page.locator(".outline.finding").bounding_box()
        assert x1 < outline["x"] + outline["width"] / 2 < x2
        assert y1 < outline["y"] + outline["height"] / 2 < y2
        page.click("#findings [data-action=hide]")
        expect(page.locator("#verification")).to_contain_text("Check again")
        page.keyboard.press("v")
        expect(page.locator("#verification")).to_have_text("Checked: only kept faces show.")

        page.locator("#visible [data-action=cast]").click()
        page.keyboard.type("<b>Me</b>\n")
        assert_message(page, "<b>Me</b> is in the cast.")
        page.keyboard.press("c")
        page.keyboard.type("<B>me</B>\n")
        expect(page.locator("dialog")).to_contain_text("<b>Me</b> is already in the cast")
        assert [len(member.crops) for member in store.list_members()] == [1]
        page.get_by_text("It is the same person").click()
        assert_message(page, "is in the cast.")
        assert [len(member.crops) for member in store.list_members()] == [2]


def test_plan_with_thousands_of_people_lists_one_page_of_cards(open_page, clip, tmp_path):
    plan = build_empty_plan(clip)
    for index in range(2000):
        doubt = "close hide" if index == 1500 else None
        plan.add_person(
            verdict="hide", by="model", doubt=doubt, tracks=[[(index + 1, 10, 10, 30, 35)]]
        )
    plan.save(tmp_path / "plan.json")
    with serve_review(tmp_path / "plan.json") as client:
        page = open_page(client)
        expect(page.locator(".card h3")).to_have_text(["Person 1501 Hidden"])
        page.click("#crowd .disclosure")
        expect(page.locator("#crowd .card")).to_have_count(24)
