"""Checks of the installation, for `blurguard doctor`.

Each probe returns a description or raises. It imports what it needs itself, so that a broken
library fails that check instead of the import of this module.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import distributions, version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from blurguard.errors import SetupError, describe_cause, describe_import_error
from blurguard.runtime.model_store import locate_hub_model
from blurguard.runtime.sessions import get_fallback_notices, list_available_devices
from blurguard.settings import Device, HardwareBackend, Settings
from blurguard.utils.directories import get_data_directory

if TYPE_CHECKING:
    from blurguard.utils.geometry import Array

FACE_IMAGE_PATH = Path(__file__).with_name("trial-face.jpg")
FACE_BOX_PX = (68, 40, 122, 105)  # in that image
MIN_FACE_IOU = 0.5
MIN_FACE_SCORE = 0.7
SOFTWARE_ENCODERS = ("libx264", "libx265", "libvpx-vp9", "prores_ks")
EXTRA_MODULES = {
    "train": ("torch", "sklearn"),
    "moviepy": ("moviepy",),
    "cluster": ("distributed",),
}


@dataclass(frozen=True)
class Check:
    """The outcome of one probe. The field names are the keys of `--json`."""

    name: str
    ok: bool
    needed: bool  # required for a run with default settings
    detail: str  # what was found, or the error and its remedy


def run_checks(settings: Settings) -> Iterator[Check]:
    """Yield a `Check` per library, model and extra, for the models and device in `settings`."""
    probes: list[tuple[str, bool, Callable[[], str]]] = [
        ("OpenCV", True, _probe_opencv),
        ("YuNet", True, partial(_probe_yunet, settings)),
        ("MediaPipe", True, _probe_mediapipe),
        ("classifier", True, partial(_probe_classifier, settings)),
        ("encoders", True, _probe_software_encoders),
        ("trial run", True, partial(_probe_pipeline, settings)),
        ("data folder", True, lambda: str(get_data_directory())),
        ("devices", True, partial(_probe_devices, settings)),
        ("scene model", False, partial(_probe_context_encoder, settings)),
        ("SFace", False, partial(_probe_face_embedder, settings)),
        ("hardware encoders", False, _probe_hardware_encoders),
        *((f"{name} extra", False, partial(_probe_extra, name)) for name in EXTRA_MODULES),
    ]
    for name, is_required, probe in probes:
        try:
            check = Check(name, True, is_required, probe())
        except ImportError as error:
            check = Check(name, False, is_required, describe_import_error(error))
        except Exception as error:  # an incompatible library can raise anything
            check = Check(name, False, is_required, describe_cause(error))
        yield check


def _probe_devices(settings: Settings) -> str:
    """It must run after the smoke test, which is what triggers any fallback to the CPU."""
    return "; ".join([", ".join(list_available_devices()), *get_fallback_notices(settings.device)])


def _probe_opencv() -> str:
    names = {distribution.name or "" for distribution in distributions()}
    wheels = sorted(name for name in names if name.startswith("opencv"))
    if len(wheels) > 1 or not hasattr(import_module("cv2"), "TrackerKCF_create"):
        raise SetupError(f"found {', '.join(wheels)}: keep only opencv-contrib-python")
    return version(wheels[0])


def _check_face_detection(detect: "Callable[[Array], Array]") -> None:
    """Raise `SetupError` unless `detect` finds the face in `FACE_IMAGE_PATH`.

    The smoke test cannot show this, because there either detector makes up for the other.
    """
    import cv2
    import numpy as np

    from blurguard.detection.detections import SCORE
    from blurguard.utils.geometry import as_float32, compute_iou

    detections = detect(cv2.imdecode(np.fromfile(FACE_IMAGE_PATH, np.uint8), cv2.IMREAD_COLOR))
    is_at_face = compute_iou(as_float32(FACE_BOX_PX), detections) > MIN_FACE_IOU
    if not (detections[is_at_face, SCORE] > MIN_FACE_SCORE).any():
        raise SetupError("it loads, but does not find a known face: reinstall BlurGuard")


def _probe_yunet(settings: Settings) -> str:
    from blurguard.detection.yunet import YUNET, load_yunet

    devices: set[Device] = {"cpu", settings.device}  # a run on a GPU may fall back to the CPU
    for device in devices:
        yunet = load_yunet(settings.models, device)
        _check_face_detection(partial(yunet.detect, threshold=MIN_FACE_SCORE))
    if path := locate_hub_model(YUNET, settings.models):
        return str(path)
    return f"the slower copy in yuface; for speed, {YUNET.download_instructions}"


def _probe_context_encoder(settings: Settings) -> str:
    from blurguard.features.dinov2 import DINOV2, load_context_encoder

    if not (encoder := load_context_encoder(settings.models, settings.device)):
        raise SetupError(
            f"people are judged more strictly, so more are hidden; {DINOV2.download_instructions}"
        )
    encoder.load_session()
    return "DINOv2-small, ready to use offline"


def _probe_face_embedder(settings: Settings) -> str:
    from blurguard.features.embedding import SFACE

    if path := locate_hub_model(SFACE, settings.models):
        return str(path)
    raise SetupError(
        f"known people are matched by clothes and hair alone; {SFACE.download_instructions}"
    )


def _probe_mediapipe() -> str:
    from blurguard.detection.mediapipe_graphs import MediaPipeFaceDetector

    _check_face_detection(MediaPipeFaceDetector().detect)
    return version("mediapipe")


def _probe_classifier(settings: Settings) -> str:
    from blurguard.classification.classifier import load_classifier, locate_classifier

    load_classifier(settings.models)
    return str(locate_classifier(settings.models))


def _probe_software_encoders() -> str:
    from blurguard.media.encoder_selection import is_encoder_available

    if missing := [name for name in SOFTWARE_ENCODERS if not is_encoder_available(name)]:
        raise SetupError(f"this PyAV lacks {', '.join(missing)}: install its standard wheel")
    return ", ".join(SOFTWARE_ENCODERS)


def _probe_pipeline(settings: Settings) -> str:
    from blurguard.pipeline.smoke_test import run_smoke_test

    return run_smoke_test(settings, FACE_IMAGE_PATH)


def _probe_hardware_encoders() -> str:
    from blurguard.media.encoder_selection import can_encode

    if backends := [name for name in get_args(HardwareBackend) if can_encode(f"h264_{name}")]:
        return ", ".join(backends)
    raise SetupError("none passed a trial encode")


def _probe_extra(name: str) -> str:
    if not all(map(find_spec, EXTRA_MODULES[name])):
        raise SetupError(f'pip install ".[{name}]" in the checkout')
    return "installed"
