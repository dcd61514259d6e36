"""Reference crops of a known person: from photos, from the cast, or from a person in a plan."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from blurguard.detection.detections import SCORE, suppress_duplicates
from blurguard.detection.detector import FaceDetector
from blurguard.detection.preprocessing import BrightenedImage, compute_analysis_size
from blurguard.errors import MediaError, UsageError
from blurguard.media.formats import is_photo
from blurguard.media.frame import MediaSource
from blurguard.media.source import open_media
from blurguard.plan.plan import Plan
from blurguard.plan.schema import Person
from blurguard.plan.timeline import Timeline
from blurguard.recognition import store
from blurguard.recognition.gallery import PersonCrop, crop_person
from blurguard.settings import PathLike
from blurguard.utils.geometry import (
    Array,
    Size,
    compute_box_scale,
    compute_box_sizes,
    compute_centers,
    compute_iou,
    get_image_size,
)


@dataclass(frozen=True)
class EnrollmentConfig:
    """Tunables of enrollment. Offsets are fractions of the image, from its center."""

    min_detection_score: float = 0.5
    max_score_deficit: float = 0.2  # a face that scores further below the photo's best is ignored
    dominant_size_ratio: float = 1.35  # a face this many times larger than the rest is the main one
    max_foreground_size_ratio: float = 2.5  # of a face at the edge over a competing central face
    max_central_offset_fraction: float = 0.12
    min_edge_offset_fraction: float = 0.28
    plan_crop_count: int = 8
    attempts_per_crop: int = 3
    min_plan_iou: float = 0.4  # between a detection and the person's box in the plan


DEFAULT_ENROLLMENT_CONFIG = EnrollmentConfig()


class _ScoredCrop(NamedTuple):
    score: float
    crop: PersonCrop


def list_photos(path: Path) -> list[Path]:
    """Return the sorted photos in the directory `path`, or `[path]` if it is no directory."""
    if not path.is_dir():
        return [path]
    photos = [
        child
        for child in sorted(path.iterdir())
        if is_photo(child) and not child.name.startswith(".")
    ]
    if not photos:
        raise UsageError(f"{path} holds no pictures")
    return photos


def list_reference_files(reference: PathLike) -> list[Path]:
    """Return the files of `reference`. An existing path takes precedence over a cast name."""
    if Path(reference).exists():
        return list_photos(Path(reference))
    if (member_path := store.get_member_path(str(reference))).exists():
        return [member_path]
    raise UsageError(f"{reference} is not a picture, a folder or a name in the cast")


def load_reference_crops(
    reference: PathLike,
    face_detector: FaceDetector,
    config: EnrollmentConfig = DEFAULT_ENROLLMENT_CONFIG,
) -> list[PersonCrop]:
    """Return the crops of `reference`: a photo, a directory of photos, or a cast name."""
    paths = list_reference_files(reference)
    if not Path(reference).exists():
        return store.load_member(paths[0]).crops
    return [enroll_from_photo(path, face_detector, config) for path in paths]


def enroll_from_photo(
    path: Path, face_detector: FaceDetector, config: EnrollmentConfig = DEFAULT_ENROLLMENT_CONFIG
) -> PersonCrop:
    """Return the crop of the main person in the photo at `path`, or raise `UsageError`."""
    if path.exists() and not is_photo(path):
        raise UsageError(f"{path} is not a JPEG, PNG, WebP or HEIC picture")
    try:
        photo = open_media(path)
    except MediaError as error:
        raise UsageError(f"{path} {error}") from error
    image = next(photo.iter_frames()).to_bgr(compute_analysis_size(photo))
    brightened = BrightenedImage(image)
    full_frame_faces = face_detector.detect_frame(brightened.apply_gamma(image))
    roi_faces = face_detector.detect_rois(brightened, full_frame_faces)
    faces = suppress_duplicates(np.concatenate([full_frame_faces, roi_faces]))
    max_score = faces[:, SCORE].max(initial=0)
    min_score = max(config.min_detection_score, max_score - config.max_score_deficit)
    faces = faces[faces[:, SCORE] >= min_score]
    if not len(faces):
        raise UsageError(f"{path} shows no person whose face can be found")
    main_face = _select_main_face(faces, get_image_size(image), config)
    if main_face is None:
        raise UsageError(f"{path} shows {len(faces)} people and no clear main one: crop it to one")
    return crop_person(image, main_face)


def _select_main_face(faces: Array, image_size: Size, config: EnrollmentConfig) -> Array | None:
    """Return the dominant face, or the central one if the other large faces are at the edges."""
    x_offsets, y_offsets = np.abs(compute_centers(faces) / image_size - 0.5).T
    sizes = compute_box_sizes(faces)
    is_central = x_offsets < config.max_central_offset_fraction
    large_indexes = np.flatnonzero(sizes * config.dominant_size_ratio > sizes.max())
    main_index, *other_indexes = large_indexes[np.argsort(x_offsets[large_indexes])]
    if other_indexes and not (
        is_central[main_index] and x_offsets[other_indexes[0]] > config.min_edge_offset_fraction
    ):
        return None
    # A person in the foreground is larger, but the photo may be framed on the person behind.
    is_at_edge = np.maximum(x_offsets, y_offsets) > config.min_edge_offset_fraction
    is_comparable = sizes * config.max_foreground_size_ratio > compute_box_sizes(faces[main_index])
    if is_at_edge[main_index] and (is_central & ~is_at_edge & is_comparable).any():
        return None
    return faces[main_index]


def enroll_from_plan(
    media: MediaSource,
    plan: Plan,
    person: Person,
    face_detector: FaceDetector,
    config: EnrollmentConfig = DEFAULT_ENROLLMENT_CONFIG,
) -> list[PersonCrop]:
    """Return the best-scoring crop of `person` in each of a few intervals of their time on screen.

    `plan` is the plan of `media` that holds `person`. Raises `UsageError` if no face is detected.
    """
    timeline, image_size = Timeline([person]), compute_analysis_size(media)
    box_scale = compute_box_scale(media.size, image_size)
    duration_pts = sum(track[-1][0] - track[0][0] for track in person.tracks)
    interval_pts = duration_pts // (config.attempts_per_crop * config.plan_crop_count)
    next_pts, last_pts = plan.source.start, max(track[-1][0] for track in person.tracks)
    attempts: list[_ScoredCrop] = []
    with closing(media.iter_frames()) as frames:
        for frame in frames:
            if frame.pts > last_pts:
                break
            if frame.pts < next_pts or not (visible := timeline.query(frame.pts)):
                continue
            next_pts = frame.pts + interval_pts
            image, box = frame.to_bgr(image_size), box_scale * visible[0].box
            faces = face_detector.detect_rois(
                BrightenedImage(image), box[None], config.min_detection_score
            )
            attempts += [
                _ScoredCrop(face[SCORE], crop_person(image, face))
                for face in faces[compute_iou(faces, box) > config.min_plan_iou][:1]
            ]
    if not attempts:
        raise UsageError(f"person {person.id}'s face is never clear enough to learn")
    group_size = config.attempts_per_crop
    return [
        max(attempts[start : start + group_size], key=lambda attempt: attempt.score).crop
        for start in range(0, len(attempts), group_size)
    ]
