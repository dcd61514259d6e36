"""Labelled clips, and the training examples sampled from them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import numpy as np

from blurguard.classification.features import FeatureSample, iter_feature_samples
from blurguard.tracking.cooccurrence import LinkedTracks
from blurguard.tracking.scan import Scan
from blurguard.utils.geometry import Array


class Label(IntEnum):
    """A person's class. UNKNOWN also marks unlabelled tracks in `LabeledClip.track_labels`."""

    UNKNOWN = -1
    PASSERBY = 0
    SUBJECT = 1


@dataclass(frozen=True)
class LabeledClip:
    """The scan of one video or photo, with its ground truth."""

    name: str
    scan: Scan
    people: list[LinkedTracks]
    labels: Array  # (people,) of Label
    # (people, 2): how many passer-by and subject boxes each person's tracks match.
    face_counts: Array = field(default_factory=lambda: np.zeros((0, 2), int))
    path: Path = Path()
    augmented: bool = False  # augmented clips are used for training only, never for scoring
    # (tracks,): 1 for a face, 0 for a false positive, or Label.UNKNOWN.
    track_labels: Array = field(default_factory=lambda: np.zeros(0, int))


@dataclass(frozen=True)
class TrainingExample:
    sample: FeatureSample
    labels: Array  # (faces,) of Label


def extract_examples(clip: LabeledClip, max_count: int | None = None) -> list[TrainingExample]:
    """Return up to `max_count` evenly spaced feature samples of `clip` with a known label."""
    examples = [
        TrainingExample(sample, labels)
        for sample in iter_feature_samples(clip.scan, clip.people)
        if ((labels := clip.labels[sample.person_indexes]) != Label.UNKNOWN).any()
    ]
    if max_count is None or len(examples) <= max_count:
        return examples
    positions = (np.arange(max_count) + 0.5) * len(examples) / max_count
    return [examples[int(position)] for position in positions]


def split_folds(clips: Sequence[LabeledClip], fold_count: int) -> list[tuple[list[int], list[int]]]:
    """Return the (training, held-out) indexes into `clips` of up to `fold_count` folds.

    Clips of one recording share a fold.
    """
    recording_names = [_get_recording_name(clip) for clip in clips]
    recordings = sorted(set(recording_names))
    fold_count = min(fold_count, len(recordings))
    clip_folds = np.array([recordings.index(name) % fold_count for name in recording_names])
    return [
        (np.flatnonzero(clip_folds != fold).tolist(), np.flatnonzero(clip_folds == fold).tolist())
        for fold in range(fold_count)
    ]


def _get_recording_name(clip: LabeledClip) -> str:
    """Videos whose names share a first word may be of one recording. Photos are independent."""
    return clip.name if clip.scan.frame_count == 1 else re.split(r"[-. ]", clip.name)[0]
