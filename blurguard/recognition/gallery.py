"""Crops of a person, the templates extracted from them, and galleries that compare templates.

The logistic coefficients come from `models/calibration.json`, fitted to labeled pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from blurguard.detection.preprocessing import crop_square
from blurguard.features.dinov2 import Dinov2Encoder
from blurguard.features.embedding import FaceEmbedder, align_face, score_face_quality
from blurguard.recognition.actor_model import (
    DEFAULT_ACTOR_MODEL_CONFIG,
    NECK_OFFSET_FACE_SIZES,
    ActorModel,
    ActorModelConfig,
)
from blurguard.recognition.descriptors import (
    CROP_OFFSET_FACE_SIZES,
    CROP_SIDE_FACE_SIZES,
    CROP_SIDE_PX,
    compute_color_descriptor,
    compute_descriptor_distance,
    crop_upper_body,
    detect_blobs,
    is_grayscale,
    rescale_blobs,
)
from blurguard.reid.similarity import compute_token_similarity, match_face_embeddings
from blurguard.runtime.model_store import load_calibration
from blurguard.utils.geometry import Array, compute_box_sizes, compute_centers

_JPEG_OPTIONS = (
    *(cv2.IMWRITE_JPEG_QUALITY, 95),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
)
_ENCODER_INPUT_SIDE_PX = 112
# The head and the chest, as fractions of an upper-body crop.
_TOKEN_REGIONS = np.array([(0.37, 0.12, 0.63, 0.43), (0.3, 0.52, 0.7, 0.95)])


@dataclass(frozen=True)
class GalleryConfig:
    """Tunables of template collection and comparison."""

    nearest_template_count: int = 3  # nearest by color; these are also compared by blobs
    max_color_distance_levels: float = 20  # beyond this no blob score can produce a match
    template_stride: int = 2  # every nth crop of a track is kept besides the nearest
    distant_template_stride: int = 6  # likewise, for a track beyond `max_color_distance_levels`
    embeddings_per_track: int = 3
    token_templates_per_track: int = 2
    max_token_templates: int = 6  # per gallery
    max_key_frames: int = 12  # per actor model
    min_token_logit: float = -2.5  # below this color logit, tokens change no outcome
    max_grayscale_chroma_levels: float = 2
    grayscale_penalty_logit: float = 2.0  # in black and white, everyone's colors agree
    # The x shift and y shift in pixels, and the scale, of each augmented crop.
    augmentations: tuple[tuple[int, int, float], ...] = ((2, 0, 0.93), (-2, 1, 1.07), (0, -2, 1.0))
    actor_model: ActorModelConfig = DEFAULT_ACTOR_MODEL_CONFIG


DEFAULT_GALLERY_CONFIG = GalleryConfig()


@dataclass(frozen=True)
class PersonCrop:
    """The BGR crops of one observation of a person."""

    upper_body: Array  # (CROP_SIDE_PX, CROP_SIDE_PX, 3)
    margins_face_sizes: tuple[float, float]  # from the face's center to the image's top and bottom
    face: Array | None = None  # aligned; None if too small or too unclear to recognize
    face_quality: float = 0

    @cached_property
    def color_descriptor(self) -> Array:
        return compute_color_descriptor(self.upper_body, self.margins_face_sizes)


@dataclass(eq=False)
class AppearanceTemplate:
    """The features of one observation.

    Blobs and tokens are expensive and most of a crowd never needs them, so they are computed on
    first use.
    """

    color_descriptor: Array
    upper_body_jpeg: bytes  # compressed, because a long video has thousands of templates
    embedding: Array | None = None
    use_tokens: bool = False  # whether this template is worth a call of the context encoder
    _tokens: Array | None = None

    def _decode_upper_body(self) -> Array:
        encoded = np.frombuffer(self.upper_body_jpeg, np.uint8)
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))

    @cached_property
    def blobs(self) -> Array:
        """The (N, 9) blobs of the crop, in face sizes from the neck."""
        face_size_px = CROP_SIDE_PX / CROP_SIDE_FACE_SIZES
        neck_offset = NECK_OFFSET_FACE_SIZES - (0, CROP_OFFSET_FACE_SIZES)
        neck = CROP_SIDE_PX / 2 + neck_offset * face_size_px
        return rescale_blobs(detect_blobs(self._decode_upper_body()), neck, face_size_px)

    def compute_tokens(self, context_encoder: Dinov2Encoder) -> Array:
        """Return the (2, D) unit-length head and chest tokens from `context_encoder`, cached."""
        if self._tokens is None:
            size = _ENCODER_INPUT_SIDE_PX, _ENCODER_INPUT_SIDE_PX
            image = cv2.resize(self._decode_upper_body(), size, interpolation=cv2.INTER_CUBIC)
            tokens, _ = context_encoder.pool_regions(image, _ENCODER_INPUT_SIDE_PX * _TOKEN_REGIONS)
            self._tokens = tokens / np.linalg.norm(tokens, axis=1, keepdims=True)
        return self._tokens


def crop_person(image: Array, detection: Array, with_face: bool = True) -> PersonCrop:
    """Return the crops of the BGR `image` at `detection`, which may be a bare box.

    The aligned face is omitted unless `with_face` is set.
    """
    center, size_px = compute_centers(detection), float(compute_box_sizes(detection))
    margins = float(center[1] / size_px), float((image.shape[0] - center[1]) / size_px)
    face_quality = score_face_quality(detection) if with_face else 0
    face = align_face(image, detection) if face_quality else None
    return PersonCrop(crop_upper_body(image, center, size_px), margins, face, face_quality)


def build_template(
    crop: PersonCrop, face_embedder: FaceEmbedder | None = None, use_tokens: bool = False
) -> AppearanceTemplate:
    """Return the template of `crop`, with a face embedding if `face_embedder` is given.

    `use_tokens` makes the template eligible for comparison by DINOv2 tokens.
    """
    embedding = face_embedder.embed(crop.face) if face_embedder and crop.face is not None else None
    jpeg = bytes(cv2.imencode(".jpg", crop.upper_body, _JPEG_OPTIONS)[1])
    return AppearanceTemplate(crop.color_descriptor, jpeg, embedding, use_tokens)


def augment_crop(
    crop: PersonCrop, config: GalleryConfig = DEFAULT_GALLERY_CONFIG
) -> list[PersonCrop]:
    """Return shifted and scaled copies of `crop`: one crop is too few to fit an actor model."""
    center = np.full(2, CROP_SIDE_PX / 2)
    images = (
        crop_square(crop.upper_body, center + shift, CROP_SIDE_PX * scale, CROP_SIDE_PX)
        for *shift, scale in config.augmentations
    )
    return [PersonCrop(image, crop.margins_face_sizes) for image in images]


@dataclass(frozen=True)
class TemplateCollector:
    """A `TrackObserver` that collects templates during the scan, which saves a second decode."""

    face_embedder: FaceEmbedder | None
    reference_descriptors: Array  # the color descriptors of every known person
    config: GalleryConfig = DEFAULT_GALLERY_CONFIG

    def capture(self, image: Array, detection: Array) -> PersonCrop:
        """Return the crops of the BGR `image` at `detection`."""
        return crop_person(image, detection, with_face=bool(self.face_embedder))

    def summarize(self, crops: list[PersonCrop]) -> list[AppearanceTemplate]:
        """Return templates of one track's `crops`: a regular sample, and those near a reference."""
        if not crops:
            return []
        config = self.config
        descriptors = np.array([crop.color_descriptor for crop in crops])
        distances = _compute_min_distances(self.reference_descriptors, descriptors)
        is_near = distances < config.max_color_distance_levels
        stride = config.template_stride if is_near.any() else config.distant_template_stride
        nearest_indexes = np.argsort(distances)[: config.nearest_template_count].tolist()
        token_indexes = nearest_indexes[: config.token_templates_per_track]
        quality_order = np.argsort([-crop.face_quality for crop in crops]).tolist()
        face_indexes = quality_order[: config.embeddings_per_track] if self.face_embedder else []
        return [
            build_template(
                crops[index],
                self.face_embedder if index in face_indexes else None,
                use_tokens=index in token_indexes and is_near[index],
            )
            for index in sorted({*nearest_indexes, *face_indexes, *range(0, len(crops), stride)})
        ]


def compute_match_logit(color_distance: Array | float, blob_score: Array | float) -> Array:
    """Return the logit that two observations in one video are one person.

    `color_distance` is in Lab levels and `blob_score` is from 0 to 1. Both broadcast.
    """
    fit = load_calibration().reference_match
    return (
        fit["bias"]
        + fit["log_color_distance"] * _to_log_distance(color_distance)
        + fit["blob_score"] * blob_score
    )


class AppearanceGallery:
    """All templates of one person. Each method compares them with those of a `probe` gallery."""

    def __init__(
        self,
        templates: Sequence[AppearanceTemplate],
        context_encoder: Dinov2Encoder | None = None,
        config: GalleryConfig = DEFAULT_GALLERY_CONFIG,
    ) -> None:
        self.templates = list(templates)
        self._context_encoder, self._config = context_encoder, config
        self.color_descriptors = np.array([template.color_descriptor for template in templates])
        self.embeddings = np.array(
            [template.embedding for template in templates if template.embedding is not None]
        )

    @cached_property
    def tokens(self) -> Array:
        """The (N, 2, D) head and chest tokens of a few templates. Empty without an encoder."""
        if not self._context_encoder:
            return np.array([])
        eligible = [template for template in self.templates if template.use_tokens]
        templates = _sample_evenly(eligible, self._config.max_token_templates)
        return np.array([template.compute_tokens(self._context_encoder) for template in templates])

    @cached_property
    def actor_model(self) -> ActorModel:
        """The actor model fitted to a few of the templates."""
        key_frames = _sample_evenly(self.templates, self._config.max_key_frames)
        return ActorModel.fit([template.blobs for template in key_frames], self._config.actor_model)

    def copy_with(self, extra_templates: Sequence[AppearanceTemplate]) -> "AppearanceGallery":
        """Return a new gallery of these templates followed by `extra_templates`."""
        templates = [*self.templates, *extra_templates]
        return AppearanceGallery(templates, self._context_encoder, self._config)

    def compute_color_distances(self, probe: "AppearanceGallery") -> Array:
        """Return the distance in Lab levels from each template of `probe` to its nearest here."""
        return _compute_min_distances(self.color_descriptors, probe.color_descriptors)

    def compute_match_score(self, probe: "AppearanceGallery") -> float:
        """Return the logit that `probe` is this person, by head and shoulders."""
        distances = self.compute_color_distances(probe)
        if distances.min() > self._config.max_color_distance_levels:
            return float(compute_match_logit(distances.min(), 0))
        logit = float(compute_match_logit(*self._score_nearest_templates(probe, distances)).max())
        logit -= self.compute_grayscale_penalty(probe)
        if logit < self._config.min_token_logit:
            return logit
        if (token_features := self.compute_token_features(probe)) is None:
            return logit
        fit = load_calibration().reference_match_tokens
        head_term, chest_term = (fit[name] * value for name, value in token_features.items())
        return logit + fit["bias"] + (head_term + chest_term)

    def compute_color_features(self, probe: "AppearanceGallery") -> dict[str, Array]:
        """Return the features of `compute_match_logit`, by coefficient name.

        Each has one entry for each of the nearest templates of `probe`.
        """
        all_distances = self.compute_color_distances(probe)
        distances, blob_scores = self._score_nearest_templates(probe, all_distances)
        return {"log_color_distance": _to_log_distance(distances), "blob_score": blob_scores}

    def compute_token_features(self, probe: "AppearanceGallery") -> dict[str, float] | None:
        """Return the token similarities of the best template pair with `probe`, by coefficient.

        Returns None if either gallery has no tokens.
        """
        if not len(probe.tokens) or not len(self.tokens):
            return None
        cosines = np.einsum("apd,bpd->abp", self.tokens, probe.tokens).reshape(-1, 2)
        head, chest = compute_token_similarity(cosines[cosines.sum(axis=1).argmax()]).tolist()
        return {"head_token_similarity": head, "chest_token_similarity": chest}

    def compute_grayscale_penalty(self, probe: "AppearanceGallery") -> float:
        """Return the logit to subtract: positive only if this gallery and `probe` lack color."""
        are_grayscale = all(
            is_grayscale(gallery.color_descriptors, self._config.max_grayscale_chroma_levels)
            for gallery in (self, probe)
        )
        return self._config.grayscale_penalty_logit if are_grayscale else 0.0

    def compute_face_similarity(self, probe: "AppearanceGallery") -> float:
        """Return the highest cosine to a face embedding of `probe`. Both must have embeddings."""
        return float(np.einsum("ad,bd->ab", self.embeddings, probe.embeddings).max())

    def match_faces(
        self, probe: "AppearanceGallery", face_embedder: FaceEmbedder | None
    ) -> bool | None:
        """Return whether `probe` has this face, by `face_embedder`; None if inconclusive."""
        return match_face_embeddings(self.embeddings, probe.embeddings, face_embedder)

    def _score_nearest_templates(
        self, probe: "AppearanceGallery", distances: Array
    ) -> tuple[Array, Array]:
        """Return the color distances and blob scores of the templates of `probe` nearest here."""
        indexes = np.argsort(distances)[: self._config.nearest_template_count]
        scores = [self.actor_model.score_crop(probe.templates[index].blobs) for index in indexes]
        return distances[indexes], np.array(scores)


def _compute_min_distances(gallery_descriptors: Array, probe_descriptors: Array) -> Array:
    return compute_descriptor_distance(gallery_descriptors[:, None], probe_descriptors).min(axis=0)


def _to_log_distance(color_distance: Array | float) -> Array:
    return np.log(np.maximum(color_distance, 1))


def _sample_evenly(templates: list[AppearanceTemplate], max_count: int) -> list[AppearanceTemplate]:
    indexes = np.linspace(0, len(templates) - 1, min(max_count, len(templates)))
    return [templates[index] for index in indexes.astype(int)]
