import re
import shutil
from dataclasses import fields

from helpers import PASSER_BY_BOXES, ROOT, SUBJECT_BOX, measure_detail_retention, read_frames

import blurguard

PAGES = [ROOT / "README.md", ROOT / "models" / "README.md", *(ROOT / "docs").glob("*.md")]


def read_code_blocks(page, language):
    return re.findall(
        rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL
    )


def test_the_python_examples_run(short_clip, tmp_path, monkeypatch):
    (tmp_path / "clips").mkdir()
    shutil.copy(short_clip, tmp_path / "clips" / "walk.mp4")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(read_code_blocks("python.md", "python")), {})
    for name in ("upload/walk.mp4", "walk-public.mp4", "walk-matte.mov", "edited.mp4"):
        assert (tmp_path / name).stat().st_size
    before, after = read_frames(short_clip)[0], read_frames(tmp_path / "walk-public.mp4")[0]
    is_visible = [
        measure_detail_retention(before, after, box) > 0.5
        for box in (SUBJECT_BOX, *PASSER_BY_BOXES)
    ]
    assert is_visible == [True, True, False, False]  # the example keeps the nearest passer-by


def test_the_example_plan_opens(tmp_path):
    (tmp_path / "plan.json").write_text(read_code_blocks("plan.md", "json")[0], "utf-8")
    assert blurguard.Plan.load(tmp_path / "plan.json").person(1).hidden


def test_every_setting_is_documented():
    usage = (ROOT / "docs" / "usage.md").read_text("utf-8")
    assert [
        f.name for f in fields(blurguard.Settings) if f"--{f.name.replace('_', '-')}" not in usage
    ] == []


def test_relative_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
