"""Recall and precision of the actor detector, by the protocol of Gandhi and Ronfard."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np

from blurguard.detection.detector import load_face_detector
from blurguard.detection.preprocessing import brighten_image
from blurguard.recognition.actor_detector import (
    ActorDetection,
    ActorQuery,
    assign_detections,
    detect_actors,
)
from blurguard.recognition.gallery import AppearanceGallery, build_template, crop_person
from blurguard.settings import Settings
from blurguard.training.labels import FrameIdentities, read_indexed_frames, read_people_file
from blurguard.utils.geometry import Array, compute_box_sizes, compute_centers

DETECTOR_NAMES = ("face detector", "blobs", "both")


@dataclass(frozen=True)
class ActorEvaluationConfig:
    max_error_face_sizes: float = 1.0  # between the centers of a detected and a labelled head
    min_face_score: float = 0.5
    # An actor is searched for from the first times their smallest size to the second times largest.
    min_size_ratio: float = 0.8
    max_size_ratio: float = 1.25


DEFAULT_ACTOR_EVALUATION_CONFIG = ActorEvaluationConfig()


@dataclass(frozen=True)
class ActorScore:
    """One row of `evaluate --people --json`, whose keys are these field names."""

    detector: str
    actors: int | None  # how many were searched for at once; None for all actors of each clip
    heads: int
    recall: float
    turned_recall: float | None  # over the heads whose face is not visible
    precision: float


def evaluate_actors(
    people_file: Path,
    video_directory: Path,
    settings: Settings,
    config: ActorEvaluationConfig = DEFAULT_ACTOR_EVALUATION_CONFIG,
) -> list[ActorScore]:
    """Return a score per detector and actor count for `people_file`'s clips in `video_directory`.

    Each labelled frame is searched with actor models fitted to its clip's other labelled frames.
    """
    totals: defaultdict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    for video_name, frames in read_people_file(people_file).items():
        trials = _run_trials(video_directory / video_name, frames, settings, config)
        for actor_count, detector_name, counts in trials:
            totals[actor_count, detector_name].update(counts)
    return [
        ActorScore(
            detector=detector_name,
            actors=actor_count or None,
            heads=counts["heads"],
            recall=counts["hits"] / counts["heads"],
            turned_recall=counts["turned_hits"] / counts["turned"] if counts["turned"] else None,
            precision=counts["hits"] / max(counts["detections"], 1),
        )
        for (actor_count, detector_name), counts in sorted(
            totals.items(), key=lambda item: item[0][0]
        )
    ]


def _run_trials(
    video_path: Path,
    frames: list[FrameIdentities],
    settings: Settings,
    config: ActorEvaluationConfig,
) -> Iterator[tuple[int, str, Counter[str]]]:
    """Yield (actor count, detector name, counts) for each subset of actors; count 0 means all."""
    decoded = read_indexed_frames(video_path, {labels.frame for labels in frames})
    heads_by_actor = defaultdict(list)
    for labels in frames:
        for name, corners in (labels.faces | labels.turned).items():
            box = np.array(corners)
            template = build_template(crop_person(decoded[labels.frame].image, box))
            heads_by_actor[name].append((labels.frame, box, template))
    for labels in frames:
        queries = {}
        for name, heads in heads_by_actor.items():
            if training_heads := [head for head in heads if head[0] != labels.frame]:
                _, boxes, templates = zip(*training_heads, strict=True)
                sizes = compute_box_sizes(np.array(boxes))
                size_range = (
                    config.min_size_ratio * sizes.min(),
                    config.max_size_ratio * sizes.max(),
                )
                queries[name] = ActorQuery(AppearanceGallery(templates), size_range)
        candidates = _detect_candidates(decoded[labels.frame].image, queries, settings, config)
        for actor_count in range(len(queries) + 1):
            for names in combinations(queries, actor_count or len(queries)):
                for detector_name in DETECTOR_NAMES:
                    assigned = assign_detections(
                        [candidates[detector_name][name] for name in names]
                    )
                    detections = dict(zip(names, assigned, strict=True))
                    yield actor_count, detector_name, _count_hits(detections, labels, config)


def _detect_candidates(
    image: Array, queries: dict[str, ActorQuery], settings: Settings, config: ActorEvaluationConfig
) -> dict[str, dict[str, list[ActorDetection]]]:
    """Return the candidate detections in `image`, by detector name and actor name."""
    face_detector = load_face_detector(settings.models, settings.device)
    faces = face_detector.detect_frame(brighten_image(image), config.min_face_score)
    galleries = [AppearanceGallery([build_template(crop_person(image, face))]) for face in faces]
    from_faces = {
        name: [
            ActorDetection(face[:4], query.gallery.compute_match_score(gallery))
            for face, gallery in zip(faces, galleries, strict=True)
        ]
        for name, query in queries.items()
    }
    from_blobs = dict(zip(queries, detect_actors(image, list(queries.values())), strict=True))
    from_both = {name: from_faces[name] + from_blobs[name] for name in queries}
    return dict(zip(DETECTOR_NAMES, (from_faces, from_blobs, from_both), strict=True))


def _count_hits(
    detections: dict[str, ActorDetection | None],
    labels: FrameIdentities,
    config: ActorEvaluationConfig,
) -> Counter[str]:
    counts: Counter[str] = Counter()
    for name, detection in detections.items():
        corners = (labels.faces | labels.turned).get(name)
        is_hit = False
        if corners and detection:
            box = np.array(corners)
            error_px = np.linalg.norm(compute_centers(box) - compute_centers(detection.box))
            is_hit = bool(error_px < config.max_error_face_sizes * compute_box_sizes(box))
        is_turned = name in labels.turned
        counts["heads"] += corners is not None
        counts["detections"] += detection is not None
        counts["hits"] += is_hit
        counts["turned"] += is_turned
        counts["turned_hits"] += is_turned and is_hit
    return counts
