"""Matching on synthetic tracks whose templates are crops of the sample's people."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from synthetic_people import make_scan, make_track

from blurguard import Settings
from blurguard.classification.policy import assign_verdicts
from blurguard.detection.detector import load_face_detector
from blurguard.pipeline.models import load_known_people
from blurguard.recognition.enrollment import enroll_from_photo
from blurguard.recognition.gallery import AppearanceGallery, build_template
from blurguard.recognition.matching import (
    DEFAULT_REFERENCE_MATCHING_CONFIG,
    TrackRuns,
    match_hide_reference,
    match_keep_reference,
)
from blurguard.runtime.model_store import load_calibration

FACE_THRESHOLDS = SimpleNamespace(match_similarity=0.5, mismatch_similarity=0.2)


@pytest.fixture(scope="module")
def crops(photos):
    face_detector = load_face_detector(Settings().models)
    return {name: enroll_from_photo(photos[name], face_detector) for name in ("subject", "navy")}


def make_observed_track(crop, start, stop, x):
    return make_track(start, stop, x, observations=[build_template(crop)])


def make_gallery(crop):
    return AppearanceGallery([build_template(crop)])


def make_face_template(crop, cosine):
    """Return a template whose embedding has this `cosine` to that of `cosine=1`."""
    return replace(build_template(crop), embedding=np.array([cosine, (1 - cosine**2) ** 0.5]))


def make_cooccurring_runs(*templates_by_person):
    tracks = [
        make_track(0, 20, 200 * index, observations=templates)
        for index, templates in enumerate(templates_by_person)
    ]
    return TrackRuns([[track] for track in tracks], make_scan(*tracks), None)


def compute_verdicts(people, probability, **settings):
    """Return each track's verdict, by its first pts and its x."""
    known_people = load_known_people(Settings(**settings))
    probabilities = np.full(len(people), probability)
    scan = make_scan(*(track for tracks in people for track in tracks))
    recognition = known_people.recognize(people, scan, probabilities > 0.5)
    return {
        (track.pts[0], track.boxes[0, 0]): person.verdict
        for person in recognition.apply(assign_verdicts(people, probabilities, 0.5))
        for track in person.tracks
    }


@pytest.fixture
def mislinked_people(crops):
    """Two people swap positions while undetected, and their tracks are linked by position."""
    subject, navy = crops["subject"], crops["navy"]
    return [
        [make_observed_track(subject, 0, 20, 100), make_observed_track(navy, 35, 60, 100)],
        [make_observed_track(navy, 0, 20, 400), make_observed_track(subject, 35, 60, 400)],
    ]


def test_wrong_link_does_not_exclude_the_hidden_person(mislinked_people, photos):
    verdicts = compute_verdicts(mislinked_people, 0.9, hide=[photos["subject"]])
    assert verdicts[0, 100] == verdicts[35, 400] == "hide"


def test_wrong_link_does_not_propagate_a_keep(mislinked_people, photos):
    verdicts = compute_verdicts(mislinked_people, 0.1, keep=[photos["subject"]])
    assert verdicts == {(0, 100): "keep", (35, 400): "keep", (0, 400): "hide", (35, 100): "hide"}


def test_recognition_changes_neither_its_input_nor_the_known_people(mislinked_people, photos):
    known_people = load_known_people(Settings(keep=[photos["subject"]]))
    attributes = dict(vars(known_people))
    recognition = known_people.recognize(mislinked_people, make_scan(), np.zeros(2, bool))
    known_people.recognize([], make_scan(), np.zeros(0, bool))
    candidates = assign_verdicts(mislinked_people, np.full(2, 0.1), 0.5)
    (named,) = (person for person in recognition.apply(candidates) if person.name)
    assert [int(track.pts[0]) for track in named.tracks] == [0, 35]
    assert [len(person.tracks) for person in candidates] == [2, 2]
    assert all(value is attributes[name] for name, value in vars(known_people).items())


def test_one_excluded_person_does_not_explain_two_cooccurring_runs(crops, photos):
    subject, navy = crops["subject"], crops["navy"]
    first_shot = [
        [make_observed_track(subject, 0, 20, 100)],
        [make_observed_track(navy, 0, 20, 400)],
    ]
    second_shot = [[make_observed_track(navy, 60, 80, x)] for x in (100, 400)]
    known_people = load_known_people(Settings(hide=[photos["subject"]]))

    def count_kept(people):
        probabilities = np.ones(len(people))
        recognition = known_people.recognize(people, make_scan(cuts=[50]), probabilities > 0.5)
        candidates = recognition.apply(assign_verdicts(people, probabilities, 0.5))
        return sum(person.verdict == "keep" for person in candidates)

    assert count_kept(first_shot + second_shot[:1]) == 2
    assert count_kept(first_shot + second_shot) == 1


def test_link_suffices_to_hide_and_a_short_gap_needs_no_match(crops, photos):
    def compute_second_verdict(start, probability, **settings):
        tracks = [make_observed_track(crops["subject"], 0, 20, 100), make_track(start, 60, 100)]
        return compute_verdicts([tracks], probability, **settings)[start, 100]

    assert compute_second_verdict(35, 0.9, hide=[photos["subject"]]) == "hide"
    assert compute_second_verdict(35, 0.1, keep=[photos["subject"]]) == "hide"
    assert compute_second_verdict(23, 0.1, keep=[photos["subject"]]) == "keep"


def test_hidden_person_is_never_fixed_as_a_passer_by(mislinked_people, photos):
    known_people = load_known_people(Settings(hide=[photos["subject"]]))
    recognition = known_people.recognize(mislinked_people, make_scan(), np.zeros(2, bool))
    assert not recognition.fixed_labels.any()


def test_moderate_score_hides_but_does_not_uncover(crops, monkeypatch):
    monkeypatch.setattr(AppearanceGallery, "compute_match_score", lambda *_: 1.0)
    runs = make_cooccurring_runs([build_template(crops["subject"])])
    reference = make_gallery(crops["subject"])
    assert match_hide_reference(reference, runs, [], None).matched_runs
    assert not match_keep_reference(reference, runs, None).matched_runs


def test_of_two_cooccurring_face_matches_one_is_kept_and_both_are_hidden(crops):
    runs = make_cooccurring_runs(
        [make_face_template(crops["navy"], 0.6)], [make_face_template(crops["subject"], 0.9)]
    )
    reference = AppearanceGallery([make_face_template(crops["subject"], 1)])
    assert match_keep_reference(reference, runs, FACE_THRESHOLDS).matched_runs == {1}
    assert match_hide_reference(reference, runs, [], FACE_THRESHOLDS).matched_runs == {0, 1}


@pytest.mark.parametrize(
    ("clothes", "face_count", "is_excluded"),
    [("navy", 2, True), ("subject", 2, False), ("navy", 1, False)],
)
def test_exclusion_by_face_needs_two_faces_and_other_clothes(
    crops, clothes, face_count, is_excluded
):
    crop = crops[clothes]
    runs = make_cooccurring_runs(
        [build_template(crop), *[make_face_template(crop, 0)] * face_count]
    )
    reference = AppearanceGallery([make_face_template(crops["subject"], 1)])
    match = match_hide_reference(reference, runs, [0], FACE_THRESHOLDS)
    assert not match.matched_runs and match.is_resolved(0) == is_excluded


def test_grayscale_match_scores_lower(crops):
    def score_against_itself(crop):
        return make_gallery(crop).compute_match_score(make_gallery(crop))

    crop = crops["subject"]
    gray = np.dstack([cv2.cvtColor(crop.upper_body, cv2.COLOR_BGR2GRAY)] * 3)
    assert score_against_itself(replace(crop, upper_body=gray)) < score_against_itself(crop) - 1


def test_color_features_reproduce_the_match_score(crops):
    gallery, probe = make_gallery(crops["subject"]), make_gallery(crops["subject"])
    fit, features = load_calibration().reference_match, gallery.compute_color_features(probe)
    logits = fit["bias"] + sum(fit[name] * values for name, values in features.items())
    assert gallery.compute_token_features(probe) is None
    assert gallery.compute_match_score(probe) == pytest.approx(logits.max())


def test_templates_are_small_defer_blobs_and_survive_pickling(crops, photos, monkeypatch):
    crop = crops["subject"]
    observer = load_known_people(Settings(hide=[photos["subject"]])).observer
    with monkeypatch.context() as patch:
        patch.setattr("blurguard.recognition.gallery.detect_blobs", None)
        pickled = pickle.dumps(observer.summarize([crop]))
    assert len(pickled) < crop.upper_body.nbytes / 2
    score = make_gallery(crop).compute_match_score(AppearanceGallery(pickle.loads(pickled)))
    assert score > DEFAULT_REFERENCE_MATCHING_CONFIG.keep.min_initial_logit
