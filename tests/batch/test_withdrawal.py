"""An output is withdrawn if, and only if, it shows something that is now hidden."""

import errno
import json
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from scripted_analysis import (
    ALL_FRAMES,
    edit_verdict_in_file,
    find_person,
    make_person,
    measure_visible_frames,
    patch_analysis,
    write_video,
)

import blurguard
from blurguard import Plan, Settings
from blurguard.errors import OutputError, UsageError
from blurguard.pipeline.withdrawal import RETENTION_DAYS
from blurguard.utils.directories import compute_key
from blurguard.utils.filesystem import hash_file

EVERYONE = Settings(everyone=True)


@pytest.fixture
def clip(tmp_path, monkeypatch):
    """A video at in/clip.mp4 whose scripted analysis keeps face 0 and hides face 2."""
    (tmp_path / "in").mkdir()
    patch_analysis(monkeypatch, lambda: [make_person(0, "keep"), make_person(2, "hide")])
    return write_video(tmp_path / "in" / "clip.mp4")


@pytest.fixture
def upload(tmp_path):
    return tmp_path / "upload"


@pytest.fixture
def first(clip, upload):
    """The result of a default run, whose output is upload/clip.mp4."""
    return process_one(clip.parent, upload)


def process_one(*arguments, **options):
    (result,) = blurguard.process(*arguments, **options)
    return result


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def type_hide(result):
    """Hide the visible person of `result` by editing its plan file."""
    edit_verdict_in_file(result.plan, result.visible[0].person, "hide")


def raise_output_error(*arguments, **options):
    raise OutputError("disk full")


def fail_in(monkeypatch, function_name):
    def raise_memory_error(*arguments):
        raise MemoryError

    monkeypatch.setattr(f"blurguard.pipeline.{function_name}", raise_memory_error)


def test_a_stale_output_moves_to_the_data_directory(cli, first, upload, data_directory):
    content = first.output.read_bytes()
    (upload / "clip.mkv").write_text("a foreign file")
    process = cli("run", "in", "-o", "upload", "--everyone", "--codec", "prores")
    (destination,) = data_directory.glob("withdrawn/*/clip.mp4")
    assert list_names(upload) == ["clip.mkv", "clip.mov"] and destination.read_bytes() == content
    assert f"Withdrew upload{os.sep}clip.mp4" in process.stdout
    assert f"kept for 30 days at {destination}" in process.stdout


def test_a_withdrawn_output_expires(clip, first, upload):
    os.utime(first.output, (0, 0))  # retention counts from the move
    result = process_one(clip, upload / "clip.mkv", EVERYONE)
    destination = result.withdrawn_to[first.output]
    for age_days, is_kept in ((RETENTION_DAYS - 1, True), (RETENTION_DAYS + 1, False)):
        mtime = time.time() - age_days * 24 * 3600
        os.utime(destination.parent, (mtime, mtime))
        process_one(clip, upload / "clip.mkv", EVERYONE)
        assert destination.exists() == is_kept


def test_a_replaced_output_is_not_kept(clip, first, upload, data_directory):
    result = process_one(clip, upload, EVERYONE)
    assert result.status == "done" and not result.withdrawn
    assert not list(data_directory.glob("withdrawn/*"))


def test_outputs_are_found_by_content_under_any_name(clip, first, upload, tmp_path):
    shutil.copy(first.output, upload / "copy.mp4")
    (upload / "edited.mp4").write_bytes(first.output.read_bytes()[:-1] + b"x")
    (clip.parent / "day 2").mkdir()
    clip.rename(clip.parent / "day 2" / "beach.mp4")
    moved_upload = upload.rename(tmp_path / "moved")
    type_hide(first)
    result = process_one(clip.parent, moved_upload)
    assert sorted(path.name for path in result.withdrawn) == ["clip.mp4", "copy.mp4"]
    assert list_names(moved_upload) == ["day 2", "edited.mp4"]


def test_a_renamed_source_withdraws_the_output_beside_it(clip):
    first = process_one(clip)
    result = process_one(clip.rename(clip.with_stem("beach")), None, EVERYONE)
    assert result.withdrawn == [first.output]


def test_an_output_that_hides_enough_stays(clip, upload):
    process_one(clip, upload / "everyone.mp4", EVERYONE)
    process_one(clip, upload / "clip.mov", Settings(quality="master"))
    result = process_one(clip, upload, Settings(style="solid"))
    assert list_names(upload) == ["clip.mov", "clip.mp4", "everyone.mp4"]
    assert not any("now hidden" in notice for notice in result.notices)


@pytest.mark.parametrize(
    ("private_name", "destination"),
    [("private/clip.mp4", "upload"), ("family.mp4", "public.mp4"), ("private/clip.mp4", ".")],
)
def test_a_private_variant_stays_and_is_named(clip, tmp_path, private_name, destination):
    private = process_one(clip, tmp_path / private_name).output
    result = process_one(clip, tmp_path / destination, EVERYONE)
    assert private.exists() and any(str(private) in notice for notice in result.notices)


def test_a_named_input_is_never_moved(clip):
    output = process_one(clip).output
    refused, _ = blurguard.process([clip, output], None, EVERYONE)
    assert "overwrite the source" in refused.error and str(output) in refused.notices[0]
    renamed, _ = blurguard.process([clip.rename(clip.with_stem("beach")), output], None, EVERYONE)
    assert renamed.ok and output.exists() and "it is an input" in renamed.notices[-1]


def test_invalid_options_touch_nothing(clip, first, upload):
    type_hide(first)
    with pytest.raises(UsageError, match=r"missing\.png"):
        blurguard.process(clip, upload, Settings(sticker="missing.png"))
    with pytest.raises(UsageError, match=r"missing\.png"):
        blurguard.render(Plan.load(first.plan), upload, Settings(sticker="missing.png"))
    result = process_one(clip, first.output, Settings(codec="prores"))
    assert "cannot hold prores" in result.error and str(first.output) in result.notices[0]
    assert first.output.exists()


@pytest.mark.parametrize("function_name", ["process.load_or_analyze_plan", "render.write_video"])
@pytest.mark.parametrize("is_typed", [False, True])
def test_a_failed_run_withdraws_only_if_it_hides_more(
    clip, first, upload, monkeypatch, function_name, is_typed
):
    fail_in(monkeypatch, function_name)
    restyled = process_one(clip, upload, Settings(style="solid", quality="master"))
    assert "out of memory" in restyled.error and first.output.exists()
    if is_typed:
        type_hide(first)
    stricter = process_one(clip, upload, Settings(everyone=not is_typed))
    assert stricter.as_json()["withdrawn"] == [str(first.output)] and not first.output.exists()
    assert Path(stricter.as_json()["withdrawn_to"][str(first.output)]).exists()


def test_a_stricter_option_that_hides_nobody_new_withdraws_nothing(
    clip, first, upload, monkeypatch
):
    fail_in(monkeypatch, "render.write_video")
    result = process_one(clip, upload / "clip.mkv", Settings(keep_above=0.9))
    assert not result.ok and first.output.exists()


def test_a_failure_after_publishing_says_that_the_output_was_written(first, monkeypatch):
    plan = Plan.load(first.plan)
    plan.add_region((0, 0, 20, 20))
    monkeypatch.setattr("blurguard.plan.corrections.write_atomically", raise_output_error)
    with pytest.raises(OutputError, match=r"clip\.mp4 was written, but disk full"):
        blurguard.render(plan, first.output)


def test_a_failed_render_names_what_it_withdrew_and_records_nothing(first, monkeypatch):
    plan = Plan.load(first.plan)
    plan.add_region((0, 0, 20, 20))
    monkeypatch.setattr("blurguard.pipeline.render.write_video", raise_output_error)
    with pytest.raises(OutputError, match=r"disk full; withdrew .*clip\.mp4.* 30 days at"):
        blurguard.render(plan, first.output)
    assert len(Plan.load(first.plan).people) == 2


def test_a_full_data_directory_fails_and_names_the_output(
    clip, first, upload, data_directory, monkeypatch
):
    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    type_hide(first)
    monkeypatch.setattr("os.fsync", raise_disk_full)
    monkeypatch.setattr("shutil.move", raise_disk_full)
    result = process_one(clip, upload)
    assert f"{first.output} may show" in result.error and "cannot be withdrawn" in result.error
    assert first.output.exists() and not list(data_directory.glob("withdrawn/*"))


def convert_to_legacy_record(result, data_directory, has_covering):
    """Replace the record of `result` with the one that version 0.3, or else 0.2, wrote."""
    plan = Plan.load(result.plan)
    fields = {"source": str(result.source), "sha256": plan.source.sha256, "recipe": "0" * 24}
    if has_covering:
        person_keys = [compute_key(person.model_dump()) for person in plan.people]
        covering = compute_key(person_keys, (["blur", "head", False, []], False))
        fields |= {"covering": covering, "request": "0" * 24}
    shutil.rmtree(data_directory / "outputs")
    (data_directory / "records").mkdir()
    name = compute_key(result.output.resolve(), hash_file(result.output))
    (data_directory / "records" / f"{name}.json").write_text(json.dumps(fields))


def test_a_legacy_output_stays_while_a_plan_explains_it(clip, upload, data_directory):
    first = process_one(clip, upload / "custom.mov")
    convert_to_legacy_record(first, data_directory, has_covering=True)
    assert not process_one(clip, upload, Settings(style="solid")).withdrawn
    type_hide(first)
    assert process_one(clip, upload).withdrawn == [first.output]


def test_a_legacy_output_of_unknown_coverage_is_withdrawn(clip, first, upload, data_directory):
    convert_to_legacy_record(first, data_directory, has_covering=False)
    os.utime(first.output, (0, 0))
    assert process_one(clip.rename(clip.with_stem("beach")), upload).withdrawn == [first.output]


def run_during_render(action):
    """Return a progress callback that calls `action` once, while the output is being encoded."""
    actions = [action]

    def report_progress(update):
        if update.stage == "render" and actions:
            actions.pop()()

    return report_progress


def test_a_hide_during_a_render_reaches_its_output(clip, upload, tmp_path):
    plan = blurguard.analyze(clip)
    corrected = plan.clone()
    corrected.hide(find_person(plan, 0).id)
    original_json = plan.to_json()
    progress = run_during_render(lambda: corrected.save(tmp_path / "plan.json"))
    result = blurguard.render(plan, upload, progress=progress)
    assert measure_visible_frames(clip, result.output) == [set(), set(ALL_FRAMES), set()]
    assert not result.visible and plan.to_json() == original_json


@pytest.mark.parametrize("name", ["clip.mp4", "clip.mkv"])
def test_a_slower_run_does_not_undo_a_later_stricter_one(clip, upload, name):
    progress = run_during_render(lambda: blurguard.process(clip, upload / name, EVERYONE))
    result = process_one(clip, upload, progress=progress)
    assert "superseded by a later run" in result.error and list_names(upload) == [name]
    assert not measure_visible_frames(clip, upload / name)[0]


def test_inode_zero_does_not_make_an_output_its_source(clip, first, upload, monkeypatch):
    def read_status(path, **options):
        status = os.stat(path, **options)  # noqa: PTH116
        fields = {name: getattr(status, name) for name in dir(status) if name.startswith("st_")}
        return SimpleNamespace(**fields | {"st_ino": 0})

    monkeypatch.setattr(Path, "stat", read_status)
    assert process_one(clip, upload).status == "skipped"
    assert "overwrite the source" in process_one(clip, clip).error
    assert process_one(clip, upload / "clip.mkv", EVERYONE).withdrawn == [first.output]
