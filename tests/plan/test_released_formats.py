"""The files that each release stored still load completely. All belong to the sample video."""

import shutil

import pytest
from helpers import ROOT, SAMPLE
from scripted_analysis import patch_scan_cache

import blurguard
from blurguard import Plan, Settings
from blurguard.media.source import hash_source
from blurguard.media.writer import WriteResult
from blurguard.plan.corrections import get_store_path
from blurguard.utils.directories import compute_key

STORED = ROOT / "tests" / "stored"
MANUAL_HIDE = (15, "face", "hide", "")
KEPT_BY_DEFAULT = (26, "face", "keep", "")
KEPT_UNDER_EVERYONE = (44, "face", "keep", "")
FROM_EXTERNAL_PLAN = [(-3, "face", "hide", "pixelate"), (40, "region", "hide", "solid")]
EXPECTED = sorted([MANUAL_HIDE, KEPT_BY_DEFAULT, KEPT_UNDER_EVERYONE, *FROM_EXTERNAL_PLAN])


def list_corrections(plan):
    """Return (first x1 // 20, kind, verdict, style) for each person whom the user decided on."""
    return sorted(
        (person.tracks[0][0][1] // 20, person.kind, person.verdict, person.style or "")
        for person in plan.people
        if person.by == "user"
    )


@pytest.fixture
def legacy_data_directory(data_directory):
    """A data directory written by 0.2.0: see tests/stored/README.md."""
    shutil.copytree(STORED / "data-folder-0.2" / "plans", data_directory / "plans")
    (data_directory / "origins").mkdir()
    for origin in (STORED / "data-folder-0.2" / "origins").iterdir():
        shutil.copy(
            origin,
            data_directory
            / "origins"
            / f"{compute_key((data_directory / 'plans' / origin.name).resolve())}.json",
        )
    return data_directory


def test_all_corrections_in_a_0_2_data_directory_are_migrated(
    legacy_data_directory, tmp_path, monkeypatch
):
    patch_scan_cache(monkeypatch)
    monkeypatch.setattr("blurguard.pipeline.render.write_video", lambda *_: WriteResult([]))
    (result,) = blurguard.process(SAMPLE, tmp_path)
    assert list_corrections(Plan.load(result.plan)) == EXPECTED
    under_everyone = list_corrections(blurguard.analyze(SAMPLE, Settings(everyone=True)))
    assert sorted(set(EXPECTED) - set(under_everyone)) == [KEPT_BY_DEFAULT]


def test_a_manual_hide_in_a_moved_version_1_plan_is_recorded(sample_plan, tmp_path):
    paths = (STORED / "data-folder-0.2" / "plans").iterdir()
    default_plan_path = min(paths, key=lambda path: len(path.name))
    Plan.load(shutil.copy(default_plan_path, tmp_path / "moved.json")).sync_corrections()
    sample_plan.sync_corrections()
    assert MANUAL_HIDE in list_corrections(sample_plan)


def test_a_version_1_store_and_a_version_2_plan_load(sample_plan):
    path = get_store_path(hash_source(SAMPLE))
    path.parent.mkdir(exist_ok=True)
    shutil.copy(STORED / "corrections-1.json", path)
    sample_plan.sync_corrections()
    assert list_corrections(sample_plan) == EXPECTED
    assert list_corrections(Plan.load(STORED / "plan-2.json")) == EXPECTED
