"""The checks of `blurguard doctor`."""

from itertools import takewhile

import pytest

from blurguard import Settings
from blurguard.detection.detections import NO_DETECTIONS
from blurguard.pipeline.doctor import run_checks


def run_check(name):
    return next(check for check in run_checks(Settings()) if check.name == name)


def test_a_working_installation_passes():
    required_checks = takewhile(lambda check: check.needed, run_checks(Settings()))
    assert [check for check in required_checks if not check.ok] == []


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("YuNet", "yunet.YuNet.detect"),
        ("MediaPipe", "mediapipe_graphs.MediaPipeFaceDetector.detect"),
    ],
)
def test_a_detector_that_finds_no_face_is_detected(monkeypatch, name, method):
    monkeypatch.setattr(f"blurguard.detection.{method}", lambda *_, **__: NO_DETECTIONS)
    check = run_check(name)
    assert check.needed and not check.ok and "known face" in check.detail


def test_an_incompatible_video_library_is_detected(monkeypatch):
    def raise_type_error(*arguments, **options):
        raise TypeError("open() got an unexpected keyword argument")

    monkeypatch.setattr("av.open", raise_type_error)
    check = run_check("trial run")
    assert check.needed and not check.ok and "unexpected keyword" in check.detail


def test_an_unmasked_face_is_detected(monkeypatch):
    monkeypatch.setattr("blurguard.rendering.compositing.composite_heads", lambda *arguments: None)
    check = run_check("trial run")
    assert not check.ok and "uncovered" in check.detail
