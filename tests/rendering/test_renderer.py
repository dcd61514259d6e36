import logging

import cv2
import numpy as np
import pytest
from helpers import (
    SAMPLE,
    ArraySource,
    build_array_plan,
    generate_background,
    measure_detail_retention,
    run_ffmpeg,
)
from synthetic_people import read_frame, render_arrays

import blurguard
from blurguard import Settings
from blurguard.errors import UsageError
from blurguard.rendering.config import RendererConfig, StyleConfig
from blurguard.rendering.mask_timeline import RenderOptions
from blurguard.rendering.renderer import PlanRenderer

BACKGROUND = generate_background(1)
FACE_BOX = (300, 150, 350, 210)
# In the first frame of the `short_clip` fixture.
PASSER_BY_MEDALS_BOX = (10, 252, 62, 275)
SUBJECT_BADGE_BOX = (195, 320, 245, 358)


def make_clip(*people, frame_count=1):
    """Return a static source and its plan. Each of `people` holds `Person` fields."""
    media = ArraySource([BACKGROUND] * frame_count)
    plan = build_array_plan(media)
    for fields in people:
        plan.add_person(**{"verdict": "hide"} | fields)
    return media, plan


def render_people(settings, *people, frame_count=1):
    return render_arrays(*make_clip(*people, frame_count=frame_count), settings)[0]


def test_mask_fades_only_outside_its_track():
    person = {"tracks": [[(10, *FACE_BOX), (20, *FACE_BOX)]]}
    frames = render_people(Settings(), person, frame_count=31)
    detail = [round(measure_detail_retention(BACKGROUND, frame, FACE_BOX), 1) for frame in frames]
    assert max(detail[10:21]) < 0.1 and detail[5] == detail[25] == 1
    assert detail[6] > detail[8] > detail[10] and detail[20] < detail[22] < detail[24]


def test_custom_sticker_is_drawn_and_its_transparent_areas_reveal_nothing(tmp_path):
    sticker_path = tmp_path / "ring.png"
    ring = cv2.circle(np.zeros((200, 200, 4), np.uint8), (100, 100), 85, (0, 0, 255, 255), 28)
    cv2.imwrite(str(sticker_path), ring)
    left_person, right_person = ({"tracks": [[(0, x, 150, x + 60, 225)]]} for x in (100, 400))
    (frame,) = render_people(Settings(), left_person | {"sticker": str(sticker_path)}, right_person)
    is_red = (frame == (255, 0, 0)).all(axis=2)
    assert is_red[:, :250].sum() > 1500 and not is_red[:, 250:].any()
    assert measure_detail_retention(BACKGROUND, frame, (112, 168, 148, 206)) < 0.1
    sticker_path.write_text("no")
    with pytest.raises(UsageError, match=r"ring\.png is not a readable PNG"):
        render_people(Settings(sticker=sticker_path), left_person)


def test_clear_area_is_never_masked():
    clear_area = {"verdict": "keep", "kind": "clear", "tracks": [[(0, 250, 100, 325, 260)]]}
    (frame,) = render_people(Settings(style="solid"), {"tracks": [[(0, *FACE_BOX)]]}, clear_area)
    assert np.array_equal(frame[100:260, 250:325], BACKGROUND[100:260, 250:325])
    assert np.ptp(frame[160:200, 326:350]) == 0


def test_config_reaches_the_mask_timeline_and_the_styles():
    media, plan = make_clip({"tracks": [[(0, *FACE_BOX)]]}, frame_count=2)
    config = RendererConfig(fade_seconds=0, style=StyleConfig(solid_level_fraction=1))
    renderer = PlanRenderer(media, plan, RenderOptions(style="solid"), pytest.fail, config=config)
    frames = [frame.pixels for frame in renderer(media.iter_frames())]
    assert (frames[0][150:210, 300:350] == 255).all()
    default_frame = render_arrays(media, plan, Settings(style="solid"))[0][1]
    assert frames[1][180, 325].min() > default_frame[180, 325].max()


def test_inpainting_fallback_is_logged_and_the_plan_is_not_modified(caplog):
    region = {"kind": "region", "tracks": [[(0, *FACE_BOX), (2, *FACE_BOX)]]}
    media, plan = make_clip(region, frame_count=3)
    original_plan = plan.model_copy(deep=True)
    with caplog.at_level(logging.INFO, "blurguard.rendering"):
        render_arrays(media, plan, Settings(style="inpaint"))
    assert "inpainting fallback: blurred instead of removed" in caplog.text
    assert plan == original_plan


@pytest.fixture(scope="module")
def short_clip_plan(_short_clip, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BLURGUARD_HOME", str(tmp_path_factory.mktemp("home")))
        return blurguard.analyze(_short_clip)


@pytest.mark.parametrize("style", ["blur", "solid", "pixelate", "sticker"])
def test_body_cover_hides_clothing_and_preserves_the_subject(
    _short_clip, short_clip_plan, tmp_path, style
):
    settings = Settings(style=style, cover="body")
    result = blurguard.render(short_clip_plan, tmp_path / "output.mp4", settings)
    before, after = read_frame(_short_clip, 0), read_frame(result.output, 0)
    assert measure_detail_retention(before, after, PASSER_BY_MEDALS_BOX) < 0.3
    assert measure_detail_retention(before, after, SUBJECT_BADGE_BOX) > 0.85


def test_body_cover_of_one_person_persists_as_a_correction(tmp_path):
    excerpt_options = ["-ss", 0.7, "-i", SAMPLE, "-t", 0.3, "-vf", "scale=640:360"]
    source = run_ffmpeg(*excerpt_options, tmp_path / "a.mp4")
    plan = blurguard.analyze(source)
    leftmost_person = min(plan.people, key=lambda person: person.tracks[0][0][1])
    plan.hide(leftmost_person.id, "solid", cover="body")
    plan.save(tmp_path / "plan.json")
    before, after = read_frame(source, 0), read_frame(blurguard.process(source)[0].output, 0)
    assert measure_detail_retention(before, after, PASSER_BY_MEDALS_BOX) < 0.3
    assert measure_detail_retention(before, after, (375, 260, 420, 278)) > 0.8
