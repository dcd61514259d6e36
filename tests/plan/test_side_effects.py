"""What each function records in the correction store, and which edits and options it finds."""

import dataclasses
import json
import pickle
import shutil

import pytest
from scripted_analysis import (
    edit_verdict_in_file,
    patch_encoder,
    read_output_summary,
)

import blurguard
from blurguard import Plan, Settings
from blurguard.errors import OutputError, PlanError, UsageError

REGION_BOX = 5, 0, 9, 9


@pytest.fixture(autouse=True)
def encoding_actions(monkeypatch):
    """Return a list of functions that the next encoding calls."""
    actions = []
    patch_encoder(monkeypatch, lambda: actions and actions.pop()())
    return actions


def run(video, **options):
    (result,) = blurguard.process(video, None, Settings(**options))
    assert result.ok, result.error
    return read_output_summary(result.output)


def render(plan, **options):
    return read_output_summary(blurguard.render(plan, None, Settings(**options)).output)


def list_visible_faces(summary):
    return [face for face, frames in enumerate(summary.visible_frames) if frames]


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_load_verify_and_export_change_neither_the_store_nor_the_plan(
    project, data_directory, monkeypatch
):
    monkeypatch.setattr("blurguard.pipeline.verify.find_exposed_faces", lambda *_: [])
    path = project.analyze()
    project.open_editor(path).edit(lambda plan: plan.add_region(REGION_BOX))
    edit_verdict_in_file(path, 1, "hide")
    files, plan = read_tree(data_directory), Plan.load(path)
    assert plan.person(1).hidden
    plan.people = [plan.person(3)]
    plan.keep(3)
    original = plan.model_copy(deep=True)
    blurguard.export(plan, project.directory / "tracks.csv")
    blurguard.verify(project.video, plan)
    assert plan == original
    assert read_tree(data_directory) == files
    summary = run(project.video)
    assert (list_visible_faces(summary), summary.region_x1) == ([1], [5])


def test_a_render_records_only_hides_and_regions_and_only_if_it_succeeds(project, encoding_actions):
    def fail_encoding():
        raise OutputError("simulated failure")

    plan = blurguard.analyze(project.video)
    plan.hide(1)
    plan.keep(3)
    plan.add_region(REGION_BOX)
    plan.add_clear_area((200, 0, 288, 96))
    original = plan.model_copy(deep=True)
    encoding_actions.append(fail_encoding)
    with pytest.raises(OutputError):
        render(plan)
    assert list_visible_faces(run(project.video)) == [0, 1]
    assert list_visible_faces(render(plan)) == list_visible_faces(render(plan)) == [1, 2]
    assert plan == original
    assert list_visible_faces(run(project.video)) == [1]
    assert blurguard.forget(project.video) == 2


def test_saving_after_a_render_records_the_keeps_and_the_final_regions(project):
    plan = blurguard.analyze(project.video)
    plan.keep(3)
    moved, removed = plan.add_region(REGION_BOX), plan.add_region((7, 0, 9, 9))
    render(plan)
    plan.reshape(moved.id, [[(0, 6, 0, 9, 9)]])
    plan.remove(removed.id)
    assert render(plan).region_x1 == [6]
    assert run(project.video).region_x1 == [5, 6, 7]
    plan.save(project.directory / "plan.json")
    summary = run(project.video)
    assert (list_visible_faces(summary), summary.region_x1) == ([0, 1, 2], [6])


def test_a_render_does_not_record_a_smaller_cover(project):
    project.open_editor().edit(lambda plan: plan.hide(3, cover="body"))
    plan = blurguard.analyze(project.video)
    plan.hide(1, cover="head")
    plan.hide(3, cover="head")
    render(plan)
    people = blurguard.analyze(project.video).people
    assert [(person.verdict, person.cover) for person in people[::2]] == [
        ("hide", None),
        ("hide", "body"),
    ]
    plan.save(project.directory / "plan.json")
    assert blurguard.analyze(project.video).person(3).cover == "head"


def test_a_render_records_the_hide_in_a_plan_file_that_no_longer_exists(project):
    path = project.analyze().rename(project.directory / "temporary.json")
    edit_verdict_in_file(path, 1, "hide")
    plan = Plan.load(path)
    path.unlink()
    render(plan)
    assert list_visible_faces(run(project.video)) == [1]


def test_a_typo_fails_the_run_until_the_plan_is_replaced_or_forgotten(project, cli):
    path = project.analyze()
    for repair in (
        lambda: project.analyze(overwrite=True),
        lambda: blurguard.forget(project.video),
    ):
        path.write_text(path.read_text().replace('"keep"', '"hidden"', 1))
        completed = cli("run", project.video, "-o", "upload", "--json")
        (file,) = json.loads(completed.stdout)["files"]
        assert completed.returncode == 1
        assert f"{path} is not a valid plan: line 10: people[0].verdict" in file["error"]
        assert not list(project.directory.glob("upload/*"))
        repair()
        run(project.video)


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_a_typed_hide_follows_its_project_directory(project, tmp_path, transfer):
    for name in ("old/footage", "old/plans", "archive"):
        (tmp_path / name).mkdir(parents=True)
    project.video = project.video.rename(tmp_path / "old/footage/clip.mp4")
    project.analyze("old/plans/plan.json")
    transfer(tmp_path / "old", tmp_path / "archive/new")
    path, video = (
        tmp_path / "archive/new/plans/plan.json",
        tmp_path / "archive/new/footage/clip.mp4",
    )
    edit_verdict_in_file(path, 1, "hide")
    valid_text = path.read_text()
    path.write_text(valid_text + ",")
    assert f"{path} is not a valid plan" in blurguard.process(video)[0].error
    path.write_text(valid_text)
    assert list_visible_faces(run(video)) == [1]


def test_a_keep_that_is_typed_back_to_hide_survives_renaming_the_plan_directory(project, tmp_path):
    path = project.analyze("plans/plan.json")
    edit_verdict_in_file(path, 3, "keep")
    assert list_visible_faces(run(project.video)) == [0, 1, 2]
    edit_verdict_in_file(path, 3, "hide")
    path.parent.rename(tmp_path / "renamed")
    assert list_visible_faces(run(project.video)) == [0, 1]


def test_a_keep_that_is_undone_during_a_render_is_not_published(project, encoding_actions):
    encoding_actions.append(project.open_editor().edit(lambda plan: plan.keep(3)))
    with pytest.raises(PlanError, match="undone during the render"):
        render(blurguard.analyze(project.video))
    assert not project.video.with_name("clip.blurguard.mp4").exists()


def test_omitted_options_follow_the_page_and_passed_ones_hide_less_only_once(project, cli):
    def run_command(*arguments):
        completed = cli(*arguments, "-o", "out.mp4")
        summary = read_output_summary(project.directory / "out.mp4")
        return summary.style, summary.cover, summary.only_subjects, "saved" in completed.stdout

    path = project.analyze()
    project.open_editor(path).set_render_options("solid", "body", True)
    assert run_command("run", project.video) == ("solid", "body", True, True)
    options = "--style", "blur", "--cover", "head", "--no-only-subjects"
    assert run_command("run", project.video, *options) == ("blur", "head", False, False)
    assert run_command("render", path) == ("blur", "body", True, True)
    blurguard.forget(project.video)
    assert run_command("run", project.video) == ("blur", "head", False, False)


def test_options_are_saved_only_by_a_successful_run(project, tmp_path):
    assert run(project.video, style="pixelate", cover="body").cover == "body"
    with pytest.raises(UsageError):
        render(blurguard.analyze(project.video), sticker=tmp_path / "missing.png")
    summary = run(project.video)
    assert (summary.style, summary.cover) == ("pixelate", "body")


def test_a_cover_chosen_during_a_render_overrides_the_older_option(project, encoding_actions):
    editor = project.open_editor()
    encoding_actions.append(lambda: editor.set_render_options(None, "body", None))
    assert run(project.video, cover="head").cover == "body"


def test_omitted_fields_survive_replace_and_pickling():
    settings = pickle.loads(pickle.dumps(dataclasses.replace(Settings(style="blur"), jobs=1)))
    assert settings == Settings(jobs=1)
    assert list(map(settings.is_omitted, ["style", "sticker", "cover"])) == [False, False, True]
    assert not dataclasses.replace(settings, cover="body").is_omitted("cover")


def test_an_argument_of_the_wrong_type_is_named(project):
    from blurguard.moviepy import BlurGuard

    plan, video = blurguard.analyze(project.video), project.video
    for call, message in (
        (lambda: BlurGuard(plan), "takes Settings, not a Plan"),
        (lambda: BlurGuard("solid"), "settings must be a Settings, not str"),
        (lambda: BlurGuard().apply(video), "clip must be a VideoClip"),
        (lambda: blurguard.analyze(None), "src must be a path, not NoneType"),
        (lambda: blurguard.analyze(video, {}), "settings must be a Settings or None, not dict"),
        (lambda: blurguard.analyze(video, progress=True), "progress must be a function"),
        (lambda: blurguard.process(video, Settings()), "dst must be a path or None"),
        (lambda: blurguard.process([video, 1]), "each item of src must be a path"),
        (lambda: blurguard.render("plan.json"), "plan must be a Plan, not str"),
        (lambda: blurguard.verify(plan, video), "output must be a path, not Plan"),
        (lambda: blurguard.export("a.csv", plan), "plan must be a Plan"),
        (lambda: blurguard.forget(plan), "src must be a path"),
        (lambda: Plan.load(b"plan.json"), "path must be a path, not bytes"),
        (lambda: plan.save(None), "path must be a path"),
        (lambda: plan.hide(1, sticker=1), "sticker: must be a path"),
        (lambda: Settings(keep_above="0.5"), "keep_above must"),
        (lambda: Settings(jobs="2"), "jobs must"),
        (lambda: Settings(hide=None), "hide must"),
        (lambda: Settings(sticker=1), "sticker must"),
        (lambda: Settings(overwrite="no"), "overwrite must"),
    ):
        with pytest.raises(blurguard.BlurGuardError, match=message):
            call()
