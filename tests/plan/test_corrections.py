"""The correction store, as plan files, the Python API, the review page and `run` share it."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import SUBJECT_BOX, measure_detail_retention, read_frames
from scripted_analysis import (
    ALL_FRAMES,
    FACE_BOXES,
    edit_verdict_in_file,
    find_person,
    make_person,
    patch_analysis,
    patch_scan_cache,
)

import blurguard
from blurguard import Plan
from blurguard.plan.corrections import CorrectionStore, get_store_path, read_store
from blurguard.plan.matching import MatchingConfig, assign_stable_ids
from blurguard.plan.resolution import apply_corrections

VISIBLE = set(ALL_FRAMES)  # the frames in which a face is visible
HIDDEN = set()


def test_external_and_stored_plans_share_corrections(project):
    first, second = project.analyze("a.json"), project.analyze("b.json")
    project.review(0, "hide", first)
    project.review(1, "hide", second)
    project.review(2, "keep")
    for visible_frames in (
        project.run(),
        project.render(first),
        project.render(project.analyze("c.json")),
    ):
        assert visible_frames == [HIDDEN, HIDDEN, VISIBLE]


def test_a_python_hide_applies_to_run(project):
    project.run(reanalyze=False)
    plan = blurguard.analyze(project.video)
    plan.hide(find_person(plan, 0).id)
    assert project.render(plan)[0] == HIDDEN and project.run(reanalyze=False) == [
        HIDDEN,
        VISIBLE,
        HIDDEN,
    ]
    assert [(entry.person, entry.verdict) for entry in project.result.corrections] == [(1, "hide")]


def test_a_manual_hide_applies_to_a_run_that_does_not_name_its_plan(project):
    edit_verdict_in_file(project.analyze(), 1, "hide")
    assert project.run() == [HIDDEN, VISIBLE, HIDDEN]


def test_a_manual_hide_survives_a_move_and_overwrite(project):
    edit_verdict_in_file(project.analyze(), 1, "hide")
    (project.directory / "plan.json").rename(project.directory / "moved.json")
    assert project.render(project.analyze("moved.json", overwrite=True))[0] == HIDDEN


def test_a_manual_hide_during_the_analysis_is_recorded(project, monkeypatch):
    project.run()
    patch_analysis(
        monkeypatch, lambda: edit_verdict_in_file(project.result.plan, 1, "hide") or project.people
    )
    assert project.run()[0] == HIDDEN


def test_reverting_a_manual_hide_takes_effect_and_the_file_is_never_rewritten(project):
    path = project.analyze()
    for verdict, expected in (("hide", HIDDEN), ("keep", VISIBLE), ("hide", HIDDEN)):
        edit_verdict_in_file(path, 1, verdict)
        edited_bytes = path.read_bytes()
        assert (
            project.render(path)[0] == project.run()[0] == expected
            and path.read_bytes() == edited_bytes
        )


def test_an_unedited_copy_reverts_no_correction(project):
    path = project.analyze()
    original_bytes = path.read_bytes()
    edit_verdict_in_file(path, 1, "hide")
    project.render(path)
    (project.directory / "copy.json").write_bytes(original_bytes)
    assert project.render(project.directory / "copy.json")[0] == HIDDEN


def test_a_hide_extends_to_the_whole_person_in_a_later_analysis(project):
    project.people[0] = make_person(0, "keep", range(10, 15))
    project.review(0, "hide")
    project.people[0] = make_person(0, "keep", shift=4)
    assert project.run() == [HIDDEN, VISIBLE, HIDDEN] and (
        project.result.kept,
        project.result.hidden,
    ) == (1, 2)


def test_a_hide_applies_where_a_later_analysis_detects_nobody(project):
    project.review(0, "hide")
    del project.people[0]
    assert project.run()[0] == HIDDEN


def test_a_hide_does_not_transfer_to_a_crossing_subject(project):
    project.review(2, "hide")
    project.people = [make_person(1, "keep", shift=np.interp(ALL_FRAMES, (20, 24, 28), (0, 96, 0)))]
    visible_frames = project.run()
    assert visible_frames[1] >= set(range(20)) and visible_frames[2] == HIDDEN


@pytest.mark.parametrize("verdict", ["hide", "keep"])
def test_a_decision_does_not_transfer_across_an_identity_switch(project, verdict):
    other_verdict = "keep" if verdict == "hide" else "hide"
    project.people = [
        make_person(0, other_verdict, range(16)),
        make_person(0, other_verdict, range(15, 30)),
    ]
    editor = project.open_editor()
    editor.edit(lambda plan: getattr(plan, verdict)(1))
    expected_people = editor.refresh().plan.people
    project.run()
    assert Plan.load(project.result.plan).people == expected_people


def test_a_keep_uncovers_only_that_face(project):
    project.review(1, "keep")
    drifting_person = make_person(1, "hide", shift=np.where(np.array(ALL_FRAMES) < 15, 0, 96))
    project.people = [make_person(0, "keep"), drifting_person]
    _, kept_frames, other_frames = project.run()
    assert kept_frames >= VISIBLE - {14}  # the mask of a box that jumps away extends back one frame
    assert other_frames == set(range(15))


def test_a_keep_does_not_uncover_a_half_overlapping_track(project):
    project.review(1, "keep")
    project.people.append(make_person(1, "hide", shift=14))
    del project.people[1]
    project.run()
    assert project.result.hidden == 2


def test_a_kept_subject_with_a_longer_track_in_a_later_analysis_is_one_person(project):
    project.people[0] = make_person(0, "keep", range(10, 20))
    project.review(0, "keep")
    project.people[0] = make_person(0, "keep")
    assert project.run()[0] == VISIBLE and project.result.kept == 2


def test_the_newest_decision_wins_from_any_plan(project):
    first, second = project.analyze("a.json"), project.analyze("b.json")
    project.review(0, "hide", first)
    project.review(0, "keep", second)
    assert project.run()[0] == project.render(first)[0] == VISIBLE


def test_a_decision_is_ordered_by_edit_time_not_save_time(project):
    plan = blurguard.analyze(project.video)
    plan.keep(find_person(plan, 2).id)
    project.review(2, "hide")
    assert project.render(plan)[2] == HIDDEN


def test_a_keep_overrides_everyone_only_if_made_under_it(project):
    project.review(0, "hide")
    project.review(0, "keep")
    assert project.run(everyone=True) == [HIDDEN] * 3
    project.review(1, "keep", project.result.plan)
    assert project.run(everyone=True) == [HIDDEN, VISIBLE, HIDDEN] and project.run() == [
        VISIBLE,
        VISIBLE,
        HIDDEN,
    ]


def test_ids_are_stable_across_analyses(project):
    project.review(0, "hide")
    project.people = [
        make_person(2, "hide", shift=2),
        make_person(1, "keep", range(3, 30)),
        make_person(0, "keep", shift=2),
    ]
    project.run()
    for plan in (Plan.load(project.result.plan), blurguard.analyze(project.video)):
        assert [find_person(plan, face).id for face in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("face", [0, 2], ids=["kept", "hidden"])
def test_a_split_and_a_style_survive_a_new_analysis(project, face):
    project.open_editor().edit(
        lambda plan: plan.hide(plan.split(find_person(plan, face).id, 1.5).id, "solid")
    )
    project.people[face] = make_person(face, project.people[face][0], shift=2)
    assert project.run()[face] == (set(range(15)) if face == 0 else HIDDEN)
    plan = Plan.load(project.result.plan)
    assert plan.person(4).style == "solid" and plan.spans(plan.person(4)) == [(1.5, 2.9)]
    assert len(plan.people) == 4 and plan.person(face + 1).style is None


def test_regions_from_two_plans_both_apply_until_one_is_deleted(project):
    plans = [blurguard.analyze(project.video) for _ in range(2)]
    for face, plan in enumerate(plans):
        plan.add_region(FACE_BOXES[face].tolist())
        plan.save(project.directory / f"{face}.json")
    assert project.run(reanalyze=False) == project.run(everyone=True) == [HIDDEN] * 3
    fields = json.loads((project.directory / "0.json").read_text())
    del fields["people"][-1]
    (project.directory / "0.json").write_text(json.dumps(fields))
    assert (
        project.run(reanalyze=False)
        == project.render(project.directory / "1.json")
        == [VISIBLE, HIDDEN, HIDDEN]
    )


def test_undo_removes_a_correction_even_from_a_plan_that_applied_it(project):
    editor = project.open_editor(project.analyze())
    undo = editor.edit(lambda plan: plan.keep(find_person(plan, 2).id))
    assert project.run(reanalyze=False)[2] == VISIBLE
    undo()
    assert project.run(reanalyze=False)[2] == HIDDEN and not project.result.corrections


def test_concurrent_corrections_are_all_recorded(project):
    plans = [blurguard.analyze(project.video) for _ in range(8)]

    def add_region(index):
        plans[index].add_region((index, 0, index + 9, 9))
        plans[index].save(project.directory / f"{index}.json")

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(add_region, range(8)))
    assert sum(person.kind == "region" for person in blurguard.analyze(project.video).people) == 8


def test_a_damaged_file_is_reported_and_not_replaced(project):
    external_path = project.analyze()
    project.run()
    store_path = get_store_path(Plan.load(external_path).source.sha256)
    for path in (external_path, project.result.plan, store_path):
        valid_bytes = path.read_bytes()
        path.write_text("{ half an edit")
        assert str(path) in blurguard.process(project.video)[0].error
        assert path.read_text() == "{ half an edit"
        path.write_bytes(valid_bytes)


def test_a_correction_is_recorded_even_if_its_plan_cannot_be_written(project):
    plan = blurguard.analyze(project.video)
    plan.hide(find_person(plan, 0).id)
    with pytest.raises(blurguard.BlurGuardError, match="cannot be written"):
        plan.save(project.video / "plan.json")
    assert project.run()[0] == HIDDEN


def test_the_summary_lists_corrections_and_forget_deletes_them(
    cli, short_clip, tmp_path, monkeypatch
):
    patch_scan_cache(monkeypatch)

    def is_subject_visible():
        output = read_frames(short_clip.with_name("short.blurguard.mp4"))[0]
        return measure_detail_retention(read_frames(short_clip)[0], output, SUBJECT_BOX) > 0.5

    cli("analyze", short_clip, "-o", "plan.json")
    path = tmp_path / "plan.json"
    path.write_text(path.read_text().replace('"keep"', '"hide"'))
    assert (
        "your corrections applied: person" in cli("run", short_clip).stdout
        and not is_subject_visible()
    )
    assert "forgot 1 correction" in cli("forget", short_clip.parent).stdout
    assert "corrections" not in cli("run", short_clip).stdout and is_subject_visible()


def test_rendering_does_not_repeat_the_analysis(short_clip, tmp_path, monkeypatch):
    patch_scan_cache(monkeypatch)
    stored = blurguard.process(short_clip)[0].plan
    monkeypatch.setattr("blurguard.pipeline.analyze.scan_in_segments", None)
    assert blurguard.render(Plan.load(stored), tmp_path / "a.mp4").ok
    assert blurguard.process(short_clip, tmp_path / "b.mp4")[0].ok


def test_a_stricter_matching_config_takes_effect(project):
    project.people[2] = make_person(2, "hide", shift=4)
    plan = blurguard.analyze(project.video)
    project.people[2] = make_person(2, "hide")
    project.review(2, "keep")
    store = read_store(plan.source.sha256)
    for config, hidden_count in ((MatchingConfig(), 0), (MatchingConfig(min_keep_iou=0.95), 1)):
        corrected = plan.clone()
        apply_corrections(corrected, store, config)
        assert sum(person.hidden for person in corrected.people) == hidden_count


def test_assign_stable_ids_does_not_mutate_its_input(project):
    plan = blurguard.analyze(project.video)
    previous_plan = plan.clone()
    for person in previous_plan.people:
        person.id += 10
    original_json = plan.to_json()
    renumbered = assign_stable_ids(plan, previous_plan, CorrectionStore())
    assert [person.id for person in renumbered.people] == [11, 12, 13]
    assert list(renumbered.stamp.seals) == [11, 12, 13]
    assert plan.to_json() == original_json


def test_a_person_stays_part_of_the_plan_across_a_save(project):
    plan = blurguard.analyze(project.video)
    person = find_person(plan, 0)
    project.review(2, "keep")
    plan.save(project.directory / "plan.json")
    person.verdict = "hide"
    assert project.render(plan) == [HIDDEN, VISIBLE, VISIBLE]
