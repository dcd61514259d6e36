"""The commands end to end: output, exit statuses, progress and start-up."""

import contextlib
import json
import os
import pty
import re
import subprocess
import sys

import pytest
from helpers import (
    PASSER_BY_BOXES,
    SUBJECT_BOX,
    assert_only_subject_visible,
    measure_detail_retention,
    read_frames,
)
from scripted_analysis import patch_scan_cache

import blurguard
from blurguard import Plan, Settings


@pytest.fixture(autouse=True)
def scan_once(monkeypatch):
    patch_scan_cache(monkeypatch)


def test_run_prints_a_summary_and_nothing_on_stderr(cli, short_clip):
    completed = cli("run", short_clip)
    assert (completed.returncode, completed.stderr) == (0, "")
    assert (
        re.search(r"1 kept, \d hidden, \d uncertain", completed.stdout)
        and "plan: " in completed.stdout
    )
    assert_only_subject_visible(
        read_frames(short_clip)[0], read_frames(short_clip.with_name("short.blurguard.mp4"))[0]
    )


def test_run_on_a_directory_with_json_and_everyone(cli, short_clip, tmp_path):
    (file,) = json.loads(cli("run", "in", "--json", "--everyone", "--style", "pixelate").stdout)[
        "files"
    ]
    assert (file["status"], file["kept"], file["frames"]) == ("done", 0, 21)
    assert [path.name for path in (tmp_path / "in.blurguard").iterdir()] == ["short.mp4"]
    assert (
        measure_detail_retention(
            read_frames(short_clip)[0], read_frames(file["output"])[0], SUBJECT_BOX
        )
        < 0.2
    )


def test_verify_and_thorough_detect_a_deleted_track(cli, short_clip, tmp_path):
    assert cli("analyze", short_clip, "-o", "plan.json").returncode == 0
    assert cli("render", "plan.json", "-o", "good.mp4").returncode == 0
    assert cli("verify", "good.mp4", "--plan", "plan.json").returncode == 0

    plan = Plan.load(tmp_path / "plan.json")
    plan.people = [
        person for person in plan.people if abs(person.tracks[0][0][1] - PASSER_BY_BOXES[1][0]) > 15
    ]
    plan.save(tmp_path / "plan.json")
    cli("render", "plan.json", "-o", "bad.mp4")
    completed = cli("verify", "bad.mp4", "--plan", "plan.json", "--json")
    (finding,) = json.loads(completed.stdout)["findings"]
    assert completed.returncode == 1 and finding["start"] == 0 and 380 < finding["box"][0] < 440

    assert cli("render", "plan.json", "-o", "repaired.mp4", "--thorough").returncode == 0
    assert_only_subject_visible(
        read_frames(short_clip)[0], read_frames(tmp_path / "repaired.mp4")[0]
    )


def test_thorough_saves_its_findings_in_the_stored_plan(short_clip):
    (first,) = blurguard.process(short_clip)
    plan = Plan.load(first.plan)
    plan.people = [person for person in plan.people if not person.hidden]
    plan.save(first.plan)
    (result,) = blurguard.process(short_clip, None, Settings(thorough=True))
    assert_only_subject_visible(read_frames(short_clip)[0], read_frames(result.output)[0])
    assert sum(person.by == "audit" for person in Plan.load(first.plan).people) >= 3
    assert blurguard.process(short_clip, None, Settings(thorough=True))[0].status == "skipped"


@pytest.mark.parametrize(
    "arguments",
    [
        ["run"],
        ["run", "in", "--style", "smudge"],
        ["run", "in", "-o", "one.mp4"],
        ["run", "in", "--keep-above", "2"],
        ["run", "in", "--keep", "nobody"],
        ["run", "in/short.mp4", "-o", "a.jpg"],
        ["analyze", "in/short.mp4", "-o", "in/short.mp4"],
    ],
)
def test_a_usage_error_exits_with_2(cli, short_clip, arguments):
    assert cli(*arguments).returncode == 2


def test_help_imports_no_heavy_library(cli_process):
    completed = cli_process("run", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rsplit("|", 1)[-1].strip() for line in completed.stderr.splitlines()}
    assert "--everyone" in completed.stdout
    assert not imported & {"numpy", "av", "cv2", "onnxruntime"}


def test_the_package_import_is_lazy():
    code = "import sys, blurguard; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in imported if name.startswith(("blurguard", "numpy"))] == ["blurguard"]


def test_version_completion_and_doctor(cli, cli_process):
    assert re.fullmatch(r"blurguard \d+\.\d+\.\d+\n", cli("--version").stdout)
    completion_env = {
        "_BLURGUARD_COMPLETE": "complete_bash",
        "COMP_WORDS": "blurguard re",
        "COMP_CWORD": "1",
    }
    assert cli_process(env=os.environ | completion_env).stdout.split() == ["render", "review"]
    completed = cli("doctor", "--json")
    check_names = {check["name"] for check in json.loads(completed.stdout)["checks"]}
    assert completed.returncode == 0 and {"YuNet", "encoders", "SFace"} <= check_names
    assert cli("doctor", "--models", "nowhere").returncode == 1


def test_a_terminal_shows_progress_bars(short_clip):
    master_fd, slave_fd = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "blurguard", "run", short_clip],
        stderr=slave_fd,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(slave_fd)
    terminal_output = b""
    with contextlib.suppress(OSError):  # Linux reports the end of a pty as EIO
        while chunk := os.read(master_fd, 4096):
            terminal_output += chunk
    assert (
        process.wait() == 0
        and b"finding faces" in terminal_output
        and b"writing" in terminal_output
        and b"-:--:--" in terminal_output
    )


def test_the_api_reports_progress_and_a_callback_can_cancel(short_clip, tmp_path):
    events = []
    blurguard.process(short_clip.parent, tmp_path / "out", progress=events.append)
    assert list(dict.fromkeys(event.stage for event in events)) == ["analyze", "render", "done"]
    render_fractions = [event.fraction for event in events if event.stage == "render"]
    assert render_fractions == sorted(render_fractions) and render_fractions[-1] == 1

    def cancel_render(event):
        if event.stage == "render":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        blurguard.process(short_clip, tmp_path / "stopped", progress=cancel_render)
    assert not list((tmp_path / "stopped").iterdir())


def test_a_missing_device_is_named(cli, short_clip):
    completed = cli("run", short_clip, "--device", "directml")
    assert completed.returncode == 1 and "directml" in completed.stderr
