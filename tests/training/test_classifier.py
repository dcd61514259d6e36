import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import SAMPLE, SHARED

import blurguard
from blurguard import Settings
from blurguard.classification.classifier import load_classifier
from blurguard.errors import UsageError
from blurguard.training.dataset import Label, split_folds
from blurguard.training.dnn_crf import OptimizerConfig, TrainingPreset
from blurguard.training.evaluation import evaluate_methods
from blurguard.training.simulator import SimulatorConfig, simulate_clip
from blurguard.training.trainer import train_models

TINY_PRESET = TrainingPreset(40, 1, OptimizerConfig(steps=15))
HELD_OUT_SEEDS = range(10**6, 10**6 + 120)


def predict_probabilities(clip):
    return load_classifier(None).predict_probabilities(clip.scan, clip.people)


def test_held_out_scenes_are_classified_well_with_zero_to_three_subjects():
    clips = [clip for clip in map(simulate_clip, HELD_OUT_SEEDS) if clip.people]
    predictions = [predict_probabilities(clip) > 0.5 for clip in clips]
    is_kept = np.concatenate(predictions)
    labels = np.concatenate([clip.labels for clip in clips])
    assert is_kept[labels == Label.SUBJECT].mean() > 0.55
    assert is_kept[labels == Label.PASSERBY].mean() < 0.04
    assert {0, 1, 2, 3} <= {prediction.sum() for prediction in predictions}


@pytest.mark.parametrize("seed", HELD_OUT_SEEDS[:8])
def test_classifier_is_invariant_to_resolution_time_base_and_mirroring(seed):
    clip = simulate_clip(seed)
    scan, width = clip.scan, clip.scan.size[0]

    def transform_track(track):
        mirrored_boxes = track.boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0)
        return replace(track, pts=track.pts * 9 + 5, boxes=3 * mirrored_boxes)

    motion = scan.camera_motion * (1, 1, 3)
    motion[:, 0, 2] = 3 * width * (1 - motion[:, 0, 0]) - motion[:, 0, 2]
    transformed_scan = replace(
        scan,
        size=(3 * width, 3 * scan.size[1]),
        seconds_per_pts=scan.seconds_per_pts / 9,
        pts=scan.pts * 9 + 5,
        camera_motion=motion,
    )
    transformed_people = [list(map(transform_track, tracks)) for tracks in clip.people]
    transformed = replace(clip, scan=transformed_scan, people=transformed_people)
    assert predict_probabilities(transformed) == pytest.approx(
        predict_probabilities(clip), abs=0.06
    )


def test_simulator_uses_its_config():
    config = SimulatorConfig(aspect_ratios=(1,), photo_probability=1)
    scan = simulate_clip(1, config).scan
    assert scan.frame_count == 1
    assert scan.size[0] == scan.size[1]


def test_training_on_a_corrected_plan_changes_the_verdict(sample_plan, tmp_path):
    passerby = max(
        (person for person in sample_plan.people if person.hidden),
        key=lambda person: person.tracks[-1][-1][0] - person.tracks[0][0][0],
    )
    sample_plan.keep(passerby.id)
    sample_plan.save(tmp_path / "plan.json")
    model_directory = tmp_path / "models"
    train_models([tmp_path / "plan.json"], model_directory, Settings())
    for model_path in SHARED.glob("models/*.onnx"):
        (model_directory / model_path.name).symlink_to(model_path)
    retrained_plan = blurguard.analyze(SAMPLE, Settings(models=model_directory))
    assert passerby.probability < 0.2
    assert not retrained_plan.person(passerby.id).hidden


def test_training_from_scratch_is_deterministic(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("blurguard.training.dnn_crf.QUICK_PRESET", TINY_PRESET)
    caplog.set_level("INFO", "blurguard.training")
    for name in "ab":
        train_models([], tmp_path / name, Settings(), from_scratch=True, quick=True)
    first, second = ((tmp_path / name / "importance.onnx").read_bytes() for name in "ab")
    assert first == second
    assert "faces.json not fitted" in caplog.text


def test_training_without_inputs_requires_from_scratch(tmp_path):
    with pytest.raises(UsageError, match="--from-scratch"):
        train_models([], tmp_path, Settings())


def test_evaluation_compares_every_method(shared, monkeypatch):
    from dlib_embedder import DlibEmbedder

    monkeypatch.setattr(
        "blurguard.features.embedding.load_face_embedder", lambda *_: DlibEmbedder()
    )
    label_paths = [
        shared / "footage" / f"{name}.labels.json"
        for name in ("judo-dojo", "soapbox-race", "clown-makeup-station-walk")
    ]
    scores = list(evaluate_methods(label_paths, Settings(), TINY_PRESET, False, lambda _: None))
    for features in ("thesis, histogram", "thesis, embedding", "ours"):
        assert [score.method[0] for score in scores if score.features == features] == list("12345")
    largest_only, near_largest = scores[:2]
    assert largest_only.recall < near_largest.recall
    assert largest_only.false_positive_rate <= near_largest.false_positive_rate
    assert json.dumps([vars(score) for score in scores], allow_nan=False)


def test_clips_of_one_recording_share_a_fold():
    names = ["roadshow-a.mp4", "park-walk.mp4", "roadshow-b.mp4", "cafe.mp4", "zoo-1.mp4"]
    clip = simulate_clip(1)
    video = replace(clip, scan=replace(clip.scan, frame_count=9))
    folds = split_folds([replace(video, name=name) for name in names], 3)
    assert sorted(index for _, held_out in folds for index in held_out) == list(range(5))
    for training, held_out in folds:
        assert (0 in held_out) == (2 in held_out)
        assert not {*training} & {*held_out}
