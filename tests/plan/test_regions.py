"""Regions and clear areas, and the validation of edits."""

import pytest
from scripted_analysis import FACE_BOXES, make_person, patch_analysis, write_video

import blurguard
from blurguard import Plan, Settings
from blurguard.errors import PlanError

BOX = FACE_BOXES[0].tolist()


@pytest.fixture
def video(tmp_path, monkeypatch):
    patch_analysis(monkeypatch, lambda: [make_person(0, "keep")])
    return write_video(tmp_path / "clip.mp4")


def test_an_invalid_edit_raises_plan_error_and_changes_nothing(video):
    plan = blurguard.analyze(video)
    person, area = plan.person(1), plan.add_clear_area(BOX)
    original_json = plan.to_json()
    for invalid_edit in (
        lambda: plan.add_region((288, 0, 300, 20)),
        lambda: plan.add_region((-30, -30, 0, 0)),
        lambda: plan.add_region((30, 30, 10, 10)),
        lambda: plan.add_region((1, 2, 3)),
        lambda: plan.add_region(BOX, 3.5),
        lambda: plan.add_region(BOX, -2, -1),
        lambda: plan.add_region(BOX, 2, 1),
        lambda: plan.add_region(BOX, float("nan")),
        lambda: plan.add_region(BOX, style="glitter"),
        lambda: plan.add_person(verdict="hide", tracks=[[(10**9, *BOX)]]),
        lambda: plan.hide(1, "solid", cover="feet"),
        lambda: plan.hide(area.id),
        lambda: plan.remove(1),
        lambda: setattr(area, "verdict", "hide"),
        lambda: setattr(person, "verdict", "maybe"),
        lambda: setattr(person, "verdit", "hide"),
        lambda: setattr(plan, "people", [person, person]),
        lambda: setattr(plan.source, "width", 0),
        lambda: Plan(people=[]),
    ):
        with pytest.raises(PlanError):
            invalid_edit()
        assert plan.to_json() == original_json
    overhanging = plan.add_region((-9, -9, 9, 9), -1, 99)
    assert [keyframe[0] for keyframe in overhanging.tracks[0]] == [
        plan.source.start,
        plan.source.end,
    ]


def test_a_clear_area_is_recorded_moved_removed_and_overridden_by_everyone(video, tmp_path):
    def list_clear_area_x1(**settings):
        people = blurguard.analyze(video, Settings(**settings)).people
        return [person.tracks[0][0][1] for person in people if person.kind == "clear"]

    plan, path = blurguard.analyze(video), tmp_path / "plan.json"
    area = plan.add_clear_area(BOX)
    plan.save(path)
    assert (list_clear_area_x1(), list_clear_area_x1(everyone=True)) == ([30], [])
    plan.reshape(area.id, [[(0, 5, 5, 20, 20)]])
    plan.save(path)
    assert list_clear_area_x1() == [5]
    plan.remove(area.id)
    plan.save(path)
    assert list_clear_area_x1() == []
