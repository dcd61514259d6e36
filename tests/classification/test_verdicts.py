"""Verdicts on the sample video, and how a run reports them."""

import json
import logging
import shlex
import shutil

import cv2
import numpy as np
import pytest
from helpers import ROOT, SAMPLE, assert_only_subject_visible, read_frames, run_ffmpeg
from scripted_analysis import patch_scan_cache

import blurguard
from blurguard import Settings
from blurguard.classification.classifier import Classifier
from blurguard.classification.crf import CRF_LOGIT_COLUMN
from blurguard.classification.features import iter_feature_samples
from blurguard.errors import SetupError
from blurguard.media.source import open_media
from blurguard.pipeline.models import load_model_bundle
from blurguard.reid.linking import link_tracks
from blurguard.tracking.scan import scan_video
from blurguard.utils.logistic import sigmoid


@pytest.fixture
def cached_clip(short_clip, monkeypatch):
    """`short_clip`, with one scan shared between the tests."""
    patch_scan_cache(monkeypatch)
    return short_clip


@pytest.mark.parametrize("video_filter", ["fps=12", "fps=60,scale=1280:720", "crop=420:540:200:0"])
def test_subject_is_the_same_at_any_frame_rate_size_and_aspect(tmp_path, video_filter):
    options = "-t", 2.5, "-vf", video_filter, "-preset", "ultrafast"
    plan = blurguard.analyze(run_ffmpeg("-i", SAMPLE, *options, tmp_path / "a.mp4"))
    (subject,) = (person for person in plan.people if not person.hidden)
    _, _, top, _, bottom = subject.tracks[0][0]
    assert bottom - top > 0.2 * plan.source.height


def test_high_keep_above_hides_the_subject_and_lists_them_as_uncertain(cached_clip, tmp_path):
    (result,) = blurguard.process(cached_clip, tmp_path / "out", Settings(keep_above=0.9999))
    assert result.kept == 0
    assert result.uncertain[0].spans[0][0] == 0
    assert result.uncertain[0].probability > 0.5


def test_invalid_classifier_file_is_rejected(tmp_path):
    (tmp_path / "importance.onnx").write_text("no")
    with pytest.raises(SetupError, match="cannot be loaded"):
        Classifier(tmp_path / "importance.onnx")


def test_run_without_the_context_encoder_works_and_reports_it(
    without_context_encoder, short_clip, caplog
):
    with caplog.at_level(logging.INFO, "blurguard"):
        (result,) = blurguard.process(short_clip)
    assert_only_subject_visible(read_frames(short_clip)[0], read_frames(result.output)[0])
    assert "judged more strictly" in result.notices[0]
    assert "classifying without context features" in caplog.text


def test_format_1_model_gives_its_calibrated_crf_probabilities(short_clip):
    classifier = Classifier(ROOT / "tests" / "stored" / "model-1" / "importance.onnx")
    scan = scan_video(open_media(short_clip), load_model_bundle(Settings()))
    people = link_tracks(scan)
    samples, fixed_labels = iter_feature_samples(scan, people), np.zeros(len(people))
    crf_logits = classifier.crf.compute_person_features(samples, fixed_labels)[:, CRF_LOGIT_COLUMN]
    slope, offset = json.loads(classifier.crf.metadata["calibration"])
    probabilities = classifier.predict_probabilities(scan, people)
    assert probabilities == pytest.approx(sigmoid(slope * crf_logits + offset), abs=1e-5)
    assert (probabilities > 0.5).sum() == 1


def test_thumbnail_is_the_same_for_a_rendered_and_a_skipped_file(cached_clip):
    (rendered,), (skipped,) = (blurguard.process(cached_clip) for _ in range(2))
    assert (rendered.status, skipped.status) == ("done", "skipped")
    assert rendered.visible[0].thumbnail == skipped.visible[0].thumbnail != b""


def test_summary_starts_with_the_visible_people_and_the_files_to_review(
    cli, cached_clip, data_directory, tmp_path
):
    source = shutil.copy(cached_clip, tmp_path / "it's mine.mp4")
    (report,) = json.loads(cli("run", source, "-o", "out", "--json").stdout)["files"]
    assert (report["needs_review"], report["review_reasons"]) == (False, [])
    assert len(report["visible"]) == 1
    assert report["contact_sheet"].startswith(str(data_directory))
    assert cv2.imread(report["contact_sheet"])[20:160, 20:160].std() > 20
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["it's mine.mp4"]

    threshold = report["visible"][0]["probability"] - 0.003
    lines = cli("run", "it's mine.mp4", "-o", "out", "--keep-above", threshold).stdout.splitlines()
    assert lines[0] == "Visible: 1 person." and lines[2] == "Look at 1 file before you upload:"
    assert "may be a passer-by" in lines[3]
    assert shlex.split(lines[4]) == ["blurguard", "review", "it's mine.mp4", "-o", "out"]


def test_correction_of_a_close_call_clears_its_review_reason(cached_clip):
    max_probability = max(person.probability for person in blurguard.analyze(cached_clip).people)
    settings = Settings(keep_above=max_probability - 0.003)
    (result,) = blurguard.process(cached_clip, None, settings)
    plan = blurguard.Plan.load(result.plan)
    (finding,) = blurguard.verify(result.output, plan)
    assert result.needs_review
    assert (finding.kind, finding.person) == ("doubtful keep", result.visible[0].person)
    plan.keep(finding.person)
    plan.save(result.plan)
    assert not blurguard.process(cached_clip, None, settings)[0].needs_review
