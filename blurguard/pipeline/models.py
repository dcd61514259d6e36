"""Downloading and loading the models that `Settings` select."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from blurguard.classification.classifier import CLASSIFIER_FILE
from blurguard.detection.detector import load_face_detector
from blurguard.detection.yunet import YUNET
from blurguard.features import dinov2, embedding
from blurguard.runtime.model_store import locate_bundled_model, locate_hub_model
from blurguard.settings import Settings
from blurguard.tracking.config import ModelBundle
from blurguard.tracking.false_positives import FACE_FILTER_FILE
from blurguard.tracking.tracks import TrackObserver
from blurguard.utils.filesystem import hash_file

if TYPE_CHECKING:
    from blurguard.recognition.known_people import KnownPeople

DownloadCallback = Callable[[str, float], None]  # a model's display name; the fraction downloaded


def fetch_models(
    settings: Settings,
    on_download: DownloadCallback = lambda name, fraction: None,
    force_embedder: bool = False,
) -> None:
    """Download any missing model, so that no download starts in the middle of a file.

    A recently failed download of the optional face embedder is retried only with
    `force_embedder`, or if `settings` name known people.
    """
    locate_hub_model(YUNET, settings.models, partial(on_download, "the face detector"))
    dinov2.load_context_encoder(
        settings.models, settings.device, partial(on_download, "the scene model")
    )
    force_embedder = force_embedder or bool(settings.keep or settings.hide)
    embedding.load_face_embedder(
        settings.models, partial(on_download, "the face recogniser"), force_embedder
    )


def load_model_bundle(settings: Settings, observer: TrackObserver | None = None) -> ModelBundle:
    """Return the scan's models for the model directory and device in `settings`."""
    return ModelBundle(
        load_face_detector(settings.models, settings.device),
        dinov2.load_context_encoder(settings.models, settings.device),
        embedding.load_face_embedder(settings.models),
        observer,
    )


def load_known_people(settings: Settings) -> "KnownPeople | None":
    """Return the people in `settings.keep` and `settings.hide`, or None if there are none."""
    if not (settings.keep or settings.hide):
        return None
    from blurguard.recognition.known_people import KnownPeople

    return KnownPeople(settings.keep, settings.hide, load_model_bundle(settings))


def get_model_fingerprint(settings: Settings) -> list[str | bool]:
    """Return a value that changes when a model of `settings` is retrained, added or removed."""
    fetch_models(settings)
    model_directory = settings.models
    trained_files = CLASSIFIER_FILE, FACE_FILTER_FILE
    return [
        *(hash_file(locate_bundled_model(name, model_directory)) for name in trained_files),
        bool(locate_hub_model(YUNET, model_directory)),
        bool(dinov2.load_context_encoder(model_directory, settings.device)),
        bool(embedding.load_face_embedder(model_directory)),
    ]
