"""Model downloads, and the absence of any other network use. The hub is a local mock."""

import hashlib
import logging
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from threading import Thread
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from blurguard.detection.yunet import YUNET
from blurguard.features.dinov2 import DINOV2
from blurguard.features.embedding import SFACE
from blurguard.runtime.model_store import HubModel, locate_hub_model

EXAMPLE_MODEL = HubModel("a/b", "0" * 40, "model.onnx", hashlib.sha256(b"weights").hexdigest())


@pytest.fixture
def hub(tmp_path):
    """A mock hub that serves `files` by name and records `requests`. `env` points at it."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append((self.command, self.path, dict(self.headers)))
            content = server.files.get(self.path.rsplit("/", 1)[-1], b"")
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", self.path.split("/")[-2])
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests = {}, []
        removed_prefixes = ("HF_", "ORT_DISABLE_TELEMETRY", "BLURGUARD_MODELS")
        server.env = {
            name: os.environ[name] for name in os.environ if not name.startswith(removed_prefixes)
        }
        server.env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "cache"),
            "BLURGUARD_CACHE": str(tmp_path / "blurguard cache"),
            "HF_TOKEN": "hf_made_up",
        }
        Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def collect_remote_ports(tmp_path, env, *arguments):
    """Run the CLI, which must succeed, and return the ports that it connected or sent to."""
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto",
        "-o",
        tmp_path / "trace",
    ]
    subprocess.run([*trace, sys.executable, "-m", "blurguard", *arguments], check=True, env=env)
    calls = (tmp_path / "trace").read_text()
    assert "exited with 0" in calls
    return set(map(int, re.findall(r"AF_INET6?, sin6?_port=htons\((\d+)\)", calls)))


def test_a_missing_model_is_downloaded_once_at_its_revision_without_the_user_token(
    shared, context_encoder, hub, short_clip, tmp_path, capfd
):
    hub.files[DINOV2.file] = locate_hub_model(DINOV2, None).read_bytes()
    hub.files[YUNET.file] = (shared / "models" / YUNET.file).read_bytes()
    assert collect_remote_ports(tmp_path, hub.env, "run", short_clip) == {hub.server_port}
    assert {path for _, path, _ in hub.requests} == {
        f"/{model.repository}/resolve/{model.revision}/{model.file}"
        for model in (YUNET, DINOV2, SFACE)
    }
    assert "downloading the scene model" in capfd.readouterr().err
    assert "hf_made_up" not in str(hub.requests) and "short" not in str(hub.requests)
    assert collect_remote_ports(tmp_path, hub.env, "run", short_clip, "--style", "inpaint") == set()


@pytest.mark.skipif(not find_spec("yuface"), reason="needs a YuNet without the download")
def test_offline_mode_uses_no_network_even_if_a_model_is_missing(hub, short_clip, tmp_path):
    assert (
        collect_remote_ports(tmp_path, hub.env | {"HF_HUB_OFFLINE": "1"}, "run", short_clip)
        == set()
    )
    assert not hub.requests


def test_a_download_with_the_wrong_hash_is_rejected(cli_process, hub, short_clip):
    hub.files[YUNET.file] = b"something else"
    process = cli_process("run", short_clip, env=hub.env)
    assert process.returncode == 1 and "damaged or another version" in process.stderr


@pytest.fixture
def mock_download(tmp_path, monkeypatch):
    """Replace the hub client's requests, and return the mock of `hf_hub_download`."""
    monkeypatch.setenv("BLURGUARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("blurguard.runtime.model_store._located_paths", {})
    (tmp_path / "downloaded").write_bytes(b"weights")
    download = Mock(return_value=str(tmp_path / "downloaded"))
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", Mock(return_value=None))
    monkeypatch.setattr("huggingface_hub.get_hf_file_metadata", Mock())
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return download


def test_a_damaged_file_in_the_hub_cache_is_downloaded_again(mock_download, tmp_path, monkeypatch):
    damaged_path = tmp_path / "cached"
    damaged_path.write_bytes(bytes(7))
    monkeypatch.setattr(
        "huggingface_hub.try_to_load_from_cache", Mock(return_value=str(damaged_path))
    )
    assert locate_hub_model(EXAMPLE_MODEL, None).read_bytes() == b"weights"
    assert mock_download.call_args.kwargs["force_download"]


def test_download_progress_from_the_xet_client_never_decreases(mock_download):
    reporting = pytest.importorskip("huggingface_hub.utils._xet_progress_reporting")

    def download_with_xet(*arguments, tqdm_class, **options):
        with reporting.XetDownloadProgressReporter(
            reconstruction_desc="", total=100, log_level=logging.ERROR, tqdm_class=tqdm_class
        ) as reporter:
            for received_bytes, written_bytes in (50, 0), (80, 20), (110, 60), (110, 100):
                report = SimpleNamespace(
                    total_bytes=100,
                    total_bytes_completed=written_bytes,
                    total_bytes_completion_rate=1,
                    total_transfer_bytes_completed=received_bytes,
                    total_transfer_bytes_completion_rate=1,
                )
                reporter.update_progress(report)
        return mock_download.return_value

    mock_download.side_effect = download_with_xet
    fractions = []
    assert locate_hub_model(EXAMPLE_MODEL, None, fractions.append)
    assert fractions == sorted(fractions) and (fractions[0], fractions[-1]) == (0.5, 1)


@pytest.mark.parametrize("discarded_errors", [(), (ZeroDivisionError,)])
def test_an_error_of_the_progress_callback_is_raised_and_is_no_refusal(
    mock_download, tmp_path, discarded_errors
):
    def report_progress(*arguments, tqdm_class, **options):
        with suppress(*discarded_errors):
            tqdm_class(total=2).update(1)

    mock_download.side_effect = report_progress
    with pytest.raises(ZeroDivisionError):
        locate_hub_model(EXAMPLE_MODEL, None, lambda fraction: 1 / 0)
    assert not list(tmp_path.glob("cache/*.refused"))
