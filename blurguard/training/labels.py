"""Reads ground truth from label files and corrected plans, and matches it to face tracks."""

import json
import logging
import os
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel

from blurguard.errors import MediaError, UsageError, describe_cause
from blurguard.media.frame import MediaSource
from blurguard.media.source import open_media
from blurguard.pipeline.source import open_plan_source
from blurguard.plan.plan import Plan
from blurguard.plan.schema import Person
from blurguard.plan.timeline import Timeline
from blurguard.reid.linking import link_tracks
from blurguard.tracking.config import ModelBundle
from blurguard.tracking.cooccurrence import LinkedTracks
from blurguard.tracking.scan import Scan, scan_video
from blurguard.tracking.tracks import FaceTrack
from blurguard.training.augmentation import AugmentedSource
from blurguard.training.dataset import Label, LabeledClip
from blurguard.utils.geometry import (
    Array,
    compute_box_dimensions,
    compute_box_scale,
    compute_box_sizes,
    compute_iou,
)
from blurguard.utils.threads import get_core_count

logger = logging.getLogger(__name__)

LABEL_FILE_SUFFIX = ".labels.json"

BoxCorners = tuple[float, float, float, float]  # x1, y1, x2, y2 in source pixels
Schema = TypeVar("Schema", bound=BaseModel)
Scanner = Callable[[MediaSource, ModelBundle], Scan]


@dataclass(frozen=True)
class LabelingConfig:
    min_match_iou: float = 0.3  # between a track's box and a labelled box
    min_labeled_face_px: float = 24  # label files may omit smaller faces
    high_confidence_score: float = 0.8  # such a track is more likely unlabelled than false
    plan_interval_seconds: float = 0.25  # between the frames sampled from a plan
    max_concurrent_clips: int = 4


DEFAULT_LABELING_CONFIG = LabelingConfig()


class BoxClass(IntEnum):
    """What a track's box matches in one labelled frame."""

    PASSERBY = 0
    SUBJECT = 1
    UNSURE = 2
    BACKGROUND = 3  # no labelled box, although the face would be large enough to have one


class FrameLabels(BaseModel):
    frame: int
    subject: list[BoxCorners] = []
    passerby: list[BoxCorners] = []
    unsure: list[BoxCorners] = []


class LabelFile(BaseModel):
    """Schema of NAME.labels.json."""

    video: str
    kind: str | None = None  # "empty" declares that the video shows nobody
    frames: list[FrameLabels]


class FrameIdentities(BaseModel):
    """The boxes of named people in one frame."""

    frame: int
    faces: dict[str, BoxCorners]
    turned: dict[str, BoxCorners] = {}  # heads whose face is not visible


class PeopleFile(BaseModel):
    """Schema of an identity file, such as benchmarks/people.json."""

    clips: dict[str, list[FrameIdentities]]  # by video file name


class DecodedImage(NamedTuple):
    pts: int
    image: Array  # BGR, at the source's size


@dataclass(frozen=True)
class GroundTruthFrame:
    pts: int
    boxes: Array  # (N, 4) in source pixels
    classes: Array  # (N,) of BoxClass
    is_empty: bool = False  # the frame shows nobody, even below the minimum labelled size


GroundTruthReader = Callable[[MediaSource], Iterator[GroundTruthFrame]]


def load_clips(
    inputs: Sequence[Path],
    models: ModelBundle,
    augmented: bool = False,
    config: LabelingConfig = DEFAULT_LABELING_CONFIG,
) -> list[LabeledClip]:
    """Return a clip for each label file or plan in `inputs`, as `load_clip` does."""
    load = partial(load_clip, models=models, augmented=augmented, config=config)
    with ThreadPoolExecutor(min(get_core_count(), config.max_concurrent_clips)) as executor:
        return list(executor.map(load, list_label_files(inputs)))


def list_label_files(inputs: Sequence[Path]) -> list[Path]:
    """Return the paths in `inputs`, with each directory replaced by its JSON files."""
    label_paths = [
        label_path
        for path in inputs
        for label_path in (sorted(path.glob("*.json")) if path.is_dir() else [path])
    ]
    if not label_paths:
        searched = ", ".join(map(str, inputs))
        raise UsageError(f"no label files (NAME.labels.json) or plans were found in {searched}")
    return label_paths


def load_clip(
    path: Path,
    models: ModelBundle,
    augmented: bool = False,
    config: LabelingConfig = DEFAULT_LABELING_CONFIG,
    scanner: Scanner = scan_video,
) -> LabeledClip:
    """Return the labelled tracks of the video that the label file or plan at `path` refers to.

    `scanner` scans it with `models`: through an `AugmentedSource` if `augmented` is set.
    """
    if path.name.endswith(LABEL_FILE_SUFFIX):
        video_path, read_ground_truth = _open_label_file(path)
    else:
        video_path, read_ground_truth = _open_plan(path, config.plan_interval_seconds)
    try:
        original = open_media(video_path)
        media: MediaSource = original
        frames = list(read_ground_truth(original))
        if augmented:
            seed = zlib.crc32(os.fsencode(video_path.name))
            media = augmentation = AugmentedSource(original, seed)
            frames = [
                replace(frame, boxes=augmentation.transform_boxes(frame.boxes)) for frame in frames
            ]
        scan = scanner(media, models)
    except MediaError as error:
        raise MediaError(f"{video_path}: {error}") from error
    min_face_px = config.min_labeled_face_px * media.size[0] / original.size[0]
    matcher = _LabelMatcher(frames, compute_box_scale(scan.size, media.size), min_face_px, config)
    people = link_tracks(scan)
    labels, face_counts = matcher.classify_people(people)
    track_labels = np.array([matcher.classify_track(track) for track in scan.tracks])
    logger.info("%s: %d people, %d labelled frames", video_path, len(people), len(frames))
    return LabeledClip(
        video_path.name, scan, people, labels, face_counts, video_path, augmented, track_labels
    )


def read_people_file(path: Path) -> dict[str, list[FrameIdentities]]:
    """Return the labelled frames of each video in the identity file at `path`, by file name."""
    return _parse_json_file(path, PeopleFile, "people file").clips


def read_indexed_frames(
    video_path: Path, frame_indexes: Collection[int]
) -> dict[int, DecodedImage]:
    """Return the frames of the video at `video_path` that have one of `frame_indexes`."""
    media = open_media(video_path)
    with closing(media.iter_frames()) as frames:
        return {
            index: DecodedImage(frame.pts, frame.to_bgr(media.size))
            for index, frame in enumerate(frames)
            if index in frame_indexes
        }


def _parse_json_file(path: Path, schema: type[Schema], description: str) -> Schema:
    try:
        return schema.model_validate(json.loads(path.read_bytes()))
    except ValueError as error:  # invalid JSON, or pydantic's ValidationError
        raise UsageError(f"{path} is not a valid {description}: {describe_cause(error)}") from error


def _open_label_file(path: Path) -> tuple[Path, GroundTruthReader]:
    label_file = _parse_json_file(path, LabelFile, "label file")
    labels_by_index = {labels.frame: labels for labels in label_file.frames}

    def read_ground_truth(media: MediaSource) -> Iterator[GroundTruthFrame]:
        with closing(media.iter_frames()) as frames:
            for index, frame in enumerate(frames):
                if labels := labels_by_index.get(index):
                    groups = labels.passerby, labels.subject, labels.unsure  # in BoxClass order
                    boxes = np.array([box for group in groups for box in group]).reshape(-1, 4)
                    classes = np.repeat(range(len(groups)), list(map(len, groups)))
                    yield GroundTruthFrame(frame.pts, boxes, classes, label_file.kind == "empty")

    return path.with_name(label_file.video), read_ground_truth


def _open_plan(path: Path, interval_seconds: float) -> tuple[Path, GroundTruthReader]:
    """Every definite verdict is a label: the user who corrected the plan accepted the others."""
    plan = Plan.load(path)
    source = plan.source

    def get_box_class(person: Person) -> int:
        is_unsure = (person.uncertain and person.hidden) or person.by in ("everyone", "cast")
        if is_unsure:
            return BoxClass.UNSURE
        return BoxClass.PASSERBY if person.hidden else BoxClass.SUBJECT

    def read_ground_truth(media: MediaSource) -> Iterator[GroundTruthFrame]:
        timeline = Timeline(person for person in plan.people if person.kind == "face")
        end_seconds = source.to_seconds(source.end)
        for seconds in np.arange(0, end_seconds + 1e-6, interval_seconds).tolist():
            pts = source.to_pts(seconds)
            faces = timeline.query(pts)
            boxes = np.array([face.box for face in faces]).reshape(-1, 4)
            classes = np.array([get_box_class(face.person) for face in faces], int)
            yield GroundTruthFrame(pts, boxes, classes)

    return open_plan_source(plan).path, read_ground_truth


@dataclass(frozen=True)
class _LabelMatcher:
    """Labels tracks by voting over the ground-truth frames that they span."""

    frames: list[GroundTruthFrame]
    to_source_scale: Array  # (4,) from scan to source pixels
    min_face_px: float  # smaller faces may be unlabelled
    config: LabelingConfig

    def classify_people(self, people: list[LinkedTracks]) -> tuple[Array, Array]:
        """Return the `labels` and `face_counts` of `LabeledClip` for `people`."""
        votes = np.array([self._count_votes(tracks) for tracks in people], int)
        votes = votes.reshape(-1, len(BoxClass))
        passerby, subject, unsure, background = votes.T
        is_negative = (passerby > 0) | (unsure == 0) & (background > 0)
        labels = np.where(
            subject > passerby, Label.SUBJECT, np.where(is_negative, Label.PASSERBY, Label.UNKNOWN)
        )
        if self.frames and self._has_only(BoxClass.PASSERBY):
            labels[:] = Label.PASSERBY  # there is no subject between the labelled frames either
        return labels, votes[:, : BoxClass.UNSURE]

    def classify_track(self, track: FaceTrack) -> int:
        """Return 1 if `track` is a face, 0 if it is a false positive, or else Label.UNKNOWN."""
        passerby, subject, unsure, background = self._count_votes([track])
        if passerby or subject:
            return 1
        if any(frame.is_empty for frame in self.frames):
            return 0
        size_px = np.median(compute_box_sizes(track.boxes * self.to_source_scale))
        is_unmatched = background or (
            self._has_only(BoxClass.SUBJECT) and size_px > self.min_face_px
        )
        if is_unmatched and not unsure and track.scores.max() < self.config.high_confidence_score:
            return 0
        return Label.UNKNOWN

    def _has_only(self, box_class: BoxClass) -> bool:
        return all((frame.classes == box_class).all() for frame in self.frames)

    def _count_votes(self, tracks: LinkedTracks) -> Array:
        """Return the number of frames in which `tracks` match each BoxClass."""
        votes = np.zeros(len(BoxClass), int)
        for frame in self.frames:
            active = [track for track in tracks if track.pts[0] <= frame.pts <= track.pts[-1]]
            if not active:
                continue
            boxes = np.array([track.interpolate_boxes(frame.pts) for track in active])
            boxes = boxes * self.to_source_scale
            is_detected = any(np.interp(frame.pts, track.pts, track.scores) > 0 for track in active)
            ious = compute_iou(boxes[:, None], frame.boxes).max(axis=0)
            if ious.max(initial=0) > self.config.min_match_iou:
                votes[frame.classes[ious.argmax()]] += 1
            elif is_detected and compute_box_dimensions(boxes).min() > self.min_face_px:
                votes[BoxClass.BACKGROUND] += 1
        return votes
