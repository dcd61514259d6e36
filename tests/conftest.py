import io
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from helpers import SAMPLE, SHARED, run_ffmpeg
from inference_cache import patch_inference_cache

from blurguard.cli.app import run_cli
from blurguard.runtime.tuning import configure_process


def pytest_configure(config):
    """Download the models once, if the hub is reachable, so that no test uses the network."""
    configure_process()
    # Idle OpenMP threads would spin on the cores of the other xdist workers.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if hasattr(config, "workerinput"):
        return
    os.environ.pop("BLURGUARD_MODELS", None)
    if (SHARED / "models").is_dir():
        os.environ["BLURGUARD_MODELS"] = str(SHARED / "models")
    with tempfile.TemporaryDirectory() as directory:
        doctor = [sys.executable, "-m", "blurguard", "doctor"]
        subprocess.run(doctor, env=os.environ | {"BLURGUARD_HOME": directory}, capture_output=True)
    os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker("shared")


@pytest.fixture(autouse=True)
def data_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("BLURGUARD_HOME", str(directory))
    return directory


@pytest.fixture(scope="session", autouse=True)
def _inference_cache(tmp_path_factory, request):
    directory = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):
        directory = directory.parent  # common to this run's xdist workers
    (directory / "inference").mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch_inference_cache(patch, directory / "inference")
        yield


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "footage").is_dir():
        pytest.skip("needs ../shared")
    sys.path.insert(0, str(SHARED / "bench"))
    return SHARED


@pytest.fixture
def context_encoder():
    from blurguard.features.dinov2 import load_context_encoder

    return load_context_encoder(None) or pytest.skip("needs DINOv2, which the hub did not serve")


@pytest.fixture
def without_context_encoder(monkeypatch):
    """Simulate a machine that has never downloaded DINOv2."""
    monkeypatch.setattr("blurguard.features.dinov2.load_context_encoder", lambda *_: None)


@pytest.fixture(scope="session")
def _short_clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("short") / "short.mp4"
    run_ffmpeg("-ss", 0.7, "-i", SAMPLE, "-t", 0.7, "-vf", "scale=640:360", "-crf", 18, path)
    return path


@pytest.fixture
def short_clip(_short_clip, tmp_path):
    """A 0.7 s excerpt of the sample, at 360p, with the subject and all three passers-by."""
    (tmp_path / "in").mkdir()
    return Path(shutil.copy(_short_clip, tmp_path / "in"))


@pytest.fixture(scope="session")
def _sample_plan(tmp_path_factory):
    import blurguard

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BLURGUARD_HOME", str(tmp_path_factory.mktemp("home")))
        return blurguard.analyze(SAMPLE)


@pytest.fixture
def sample_plan(_sample_plan):
    return _sample_plan.model_copy(deep=True)


@pytest.fixture
def cli(tmp_path):
    """Return a function that runs the CLI in this process, in `tmp_path`, as `cli_process` does."""

    def run(*arguments):
        command = list(map(str, arguments))
        stdout, stderr = io.StringIO(), io.StringIO()
        with chdir(tmp_path), redirect_stdout(stdout), redirect_stderr(stderr):
            exit_status = run_cli(command)
        assert "Traceback" not in stderr.getvalue(), stderr.getvalue()
        return subprocess.CompletedProcess(
            command, exit_status, stdout.getvalue(), stderr.getvalue()
        )

    return run


@pytest.fixture
def cli_process(tmp_path):
    """Return a function that runs the CLI in a new process, for tests of the process itself."""

    def run(*arguments, **options):
        command = [sys.executable, "-m", "blurguard", *map(str, arguments)]
        process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, **options)
        assert "Traceback" not in process.stderr, process.stderr
        return process

    return run
