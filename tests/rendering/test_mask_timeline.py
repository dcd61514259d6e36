import pytest
from helpers import ArraySource, build_array_plan, generate_background

from blurguard.rendering.mask_timeline import MaskTimeline, RenderOptions

FRAME_SIZE = (640, 360)
TRACK = [(10, 300, 150, 350, 210), (20, 300, 150, 350, 210)]


def make_timeline(cuts=(), **person_fields):
    plan = build_array_plan(ArraySource([generate_background(1)] * 31))
    plan.cuts = list(cuts)
    plan.add_person(verdict="hide", tracks=[TRACK], **person_fields)
    return MaskTimeline(plan, RenderOptions())


def test_fade_stops_at_a_cut():
    timeline = make_timeline(cuts=[9, 22])
    masked_pts = [pts for pts in range(31) if timeline.get_masks(pts, FRAME_SIZE).masks]
    assert masked_pts == [pts for pts in range(31) if timeline.has_masks_between(pts, pts)]
    assert masked_pts == list(range(9, 22))


def test_roll_follows_the_shorter_arc_and_is_constant_beyond_its_samples():
    timeline = make_timeline(leans=[(12, 170), (16, -150)])
    masks = [timeline.get_masks(pts, FRAME_SIZE).masks[0] for pts in (10, 14, 20)]
    assert [mask.shape.roll_degrees for mask in masks] == pytest.approx([170, -170, -150])
