"""The graph cache, and the GPU path with the CPU substituted for the device."""

import logging
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import ROOT, read_frames

import blurguard
from blurguard import Settings
from blurguard.detection import detector
from blurguard.detection.yunet import YUNET
from blurguard.errors import SetupError
from blurguard.runtime.model_store import locate_hub_model
from blurguard.runtime.sessions import CachedGraph, GpuSessionPool, open_session
from blurguard.utils.checksums import get_checksum_path
from blurguard.utils.geometry import compute_iou

MODEL_PATH = ROOT / "tests/stored/model-1/importance.onnx"


@pytest.fixture
def broken_directml(monkeypatch, without_context_encoder):
    """Make onnxruntime list a DirectML provider, which cannot load."""
    if not locate_hub_model(YUNET, Settings().models):
        pytest.skip("needs the YuNet file")
    monkeypatch.setattr(
        "blurguard.runtime.sessions.list_available_devices", lambda: ["directml", "cpu"]
    )
    monkeypatch.setattr("blurguard.runtime.sessions._device_failures", {})
    monkeypatch.setattr("blurguard.detection.detector._load", detector.FaceDetector)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_auto_falls_back_with_a_notice_and_a_named_device_fails(
    broken_directml, short_clip, capfd, caplog
):
    caplog.set_level(logging.INFO, "blurguard")
    plan = blurguard.analyze(short_clip)
    assert sum(person.hidden for person in plan.people) >= 3
    assert any(notice.startswith("directml failed, so the processor") for notice in plan.notices)
    assert "directml failed, falling back to the CPU" in caplog.text
    with pytest.raises(SetupError, match="directml failed"):
        blurguard.analyze(short_clip, Settings(device="directml"))
    assert capfd.readouterr().out == ""


def test_the_gpu_uses_few_input_shapes_and_matches_the_cpu(
    broken_directml, short_clip, monkeypatch
):
    opened_devices, open_graph = [], CachedGraph.open
    monkeypatch.setattr(
        CachedGraph,
        "open",
        lambda graph, device="cpu": opened_devices.append(device) or open_graph(graph),
    )
    gpu, cpu = (detector.FaceDetector(Settings().models, device) for device in ("auto", "cpu"))
    image = read_frames(short_clip)[0]
    for width in range(440, 641, 50):
        gpu_boxes, cpu_boxes = (
            face_detector.detect_frame(image[: width // 2 + 40, :width], 0.7)
            for face_detector in (gpu, cpu)
        )
        assert len(cpu_boxes) and np.allclose(
            np.sort(gpu_boxes[:, 0]), np.sort(cpu_boxes[:, 0]), atol=2
        )
    assert opened_devices.count("directml") == 1
    for column_count in (2, 3):  # face_detector batch of tiles, then face_detector and a half
        tiled_image = np.tile(image, (2, column_count, 1))
        gpu_boxes, cpu_boxes = (
            face_detector.detect_frame(tiled_image, 0.7) for face_detector in (gpu, cpu)
        )
        assert (
            len(cpu_boxes) > 10
            and (compute_iou(cpu_boxes[:, None], gpu_boxes).max(axis=1) > 0.8).all()
        )
    assert opened_devices.count("directml") <= 3


@pytest.fixture
def graph(tmp_path, monkeypatch):
    """A graph that is not cached yet. Its `build` is a mock."""
    monkeypatch.setenv("BLURGUARD_CACHE", str(tmp_path))
    return CachedGraph("graph-1.onnx", Mock(return_value=MODEL_PATH.read_bytes()))


def zero_middle_bytes(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 16] = bytes(16)
    path.write_bytes(content)
    open_session(path)  # it still loads, because the bytes are weights


@pytest.mark.parametrize(
    "damage",
    [
        zero_middle_bytes,
        lambda path: path.write_bytes(b"damaged"),
        lambda path: get_checksum_path(path).unlink(),
        lambda path: get_checksum_path(path).write_bytes(b"\xff"),
    ],
)
def test_a_graph_is_built_once_and_rebuilt_if_damaged(graph, caplog, damage):
    caplog.set_level(logging.INFO, "blurguard")
    graph.open()
    graph.open()
    assert graph.build.call_count == 1 and f"running the cached graph {graph.path}" in caplog.text
    damage(graph.path)
    graph.open()
    graph.open()
    assert graph.build.call_count == 2 and "does not match its checksum" in caplog.text
    assert graph.path.read_bytes() == graph.build.return_value


def test_a_damaged_graph_that_cannot_be_rebuilt_counts_as_not_cached(graph):
    graph.open()
    zero_middle_bytes(graph.path)
    graph.build.side_effect = SetupError("the weights are missing")
    with pytest.raises(SetupError, match="weights are missing"):
        graph.open()
    assert not graph.is_cached


def test_telemetry_is_disabled_before_a_session_opens(monkeypatch):
    calls = Mock()
    calls.open.return_value.get_providers.return_value = ["CPUExecutionProvider"]
    monkeypatch.setattr("onnxruntime.disable_telemetry_events", calls.disable_telemetry)
    monkeypatch.setattr("onnxruntime.InferenceSession", calls.open)
    open_session(MODEL_PATH)
    assert [name for name, *_ in calls.mock_calls[:2]] == ["disable_telemetry", "open"]


@pytest.fixture
def ignored_enable_fallback(monkeypatch):
    """Simulate onnxruntime 1.21, whose sessions always start with the fallback enabled."""
    import onnxruntime

    initialize = onnxruntime.InferenceSession.__init__
    monkeypatch.setattr(
        "onnxruntime.InferenceSession.__init__",
        lambda *arguments, enable_fallback: initialize(*arguments),
    )


def test_a_provider_failure_during_inference_is_raised(ignored_enable_fallback):
    from onnxruntime.capi.onnxruntime_pybind11_state import EPFail

    session = open_session(MODEL_PATH)
    session._sess = Mock(wraps=session._sess, run=Mock(side_effect=EPFail("device lost")))
    with pytest.raises(EPFail):
        session.run(None, {model_input.name: None for model_input in session.get_inputs()})


def test_gpu_startup_logs_what_onnxruntime_prints_and_leaves_stdout_alone(
    broken_directml, ignored_enable_fallback, graph, monkeypatch, capsys, caplog
):
    import onnxruntime

    create_session = onnxruntime.InferenceSession._create_inference_session

    def fail_on_gpu(session, providers, *arguments):
        if providers != ["CPUExecutionProvider"]:
            sys.stdout.write("from another thread")
            session._fallback_providers = ["CPUExecutionProvider"]
            raise RuntimeError("no driver")
        create_session(session, providers, *arguments)

    monkeypatch.setattr(onnxruntime.InferenceSession, "_create_inference_session", fail_on_gpu)
    caplog.set_level(logging.INFO, "blurguard")
    pool = GpuSessionPool(lambda: graph, "auto")
    assert pool.run(np.zeros(1)) is None and not pool
    assert capsys.readouterr().out == "from another thread"
    assert "onnxruntime: EP Error no driver" in caplog.text
    assert "print" not in vars(onnxruntime)
