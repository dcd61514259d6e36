"""The rules around the classifier, on synthetic tracks."""

from dataclasses import replace

import numpy as np
import pytest
from synthetic_people import SECONDS_PER_PTS, make_scan, make_track

from blurguard.classification.classifier import load_classifier
from blurguard.classification.policy import (
    PolicyConfig,
    assign_review_reasons,
    detect_posed_group,
    drop_isolated_false_positives,
)
from blurguard.features.descriptor import YAW
from blurguard.features.dinov2 import CONTEXT_FEATURE_COUNT
from blurguard.reid.candidate import PersonCandidate


@pytest.fixture
def confident_classifier(monkeypatch):
    """The bundled classifier, with a logit of 5 for everyone before the rules apply."""
    monkeypatch.setattr(
        "blurguard.classification.classifier.compute_smoothed_logits",
        lambda model, features, *_: np.full(len(features), 5.0),
    )
    return load_classifier(None)


def list_review_reasons(people, **options):
    is_out_of_distribution = load_classifier(None).is_out_of_distribution
    flagged = assign_review_reasons(people, make_scan(), is_out_of_distribution, 0.5, **options)
    assert not any(person.doubt for person in people)  # the inputs are unchanged
    return [person.doubt for person in flagged if person.doubt]


@pytest.mark.parametrize(
    ("probability", "sample_count", "expected"),
    [
        (0.95, 100, []),
        (0.6, 100, ["close keep"]),
        (0.45, 100, ["close hide"]),
        (0.1, 100, []),
        (0.45, 5, []),
        (0.6, 5, ["close keep"]),
    ],
)
def test_only_close_calls_get_a_review_reason(probability, sample_count, expected):
    verdict = "keep" if probability > 0.5 else "hide"
    person = PersonCandidate([make_track(0, sample_count)], probability, verdict)
    assert list_review_reasons([person]) == expected


def test_low_confidence_crowd_is_flagged_once():
    def make_crowd(count, score):
        tracks = [replace(make_track(0, 5, x=x), scores=np.full(5, score)) for x in range(count)]
        return [PersonCandidate([track], 0.01, "hide") for track in tracks]

    assert list_review_reasons(make_crowd(20, 0.5)) == ["faint crowd"]
    assert list_review_reasons(make_crowd(20, 0.9)) == []
    assert list_review_reasons(make_crowd(3, 0.5)) == []
    config = PolicyConfig(min_low_confidence_tracks=3)
    assert list_review_reasons(make_crowd(3, 0.5), config=config) == ["faint crowd"]


def test_context_does_not_uncover_a_person_whom_the_crf_rejects(confident_classifier):
    subject, passer_by = make_track(0, 200), make_track(90, 96, x=5)
    passer_by.boxes[:] /= 4
    probabilities = confident_classifier.predict_probabilities(
        make_scan(), [[subject], [passer_by]]
    )
    assert probabilities[0] > 0.9 and probabilities[1] < 0.5


def test_very_short_shot_is_no_evidence_of_a_subject(confident_classifier):
    people = [[make_track(0, 3)], [make_track(3, 200)]]
    in_short_shot, in_long_shot = confident_classifier.predict_probabilities(
        make_scan(cuts=[3]), people
    )
    assert in_short_shot < 0.5 < in_long_shot


@pytest.mark.parametrize(
    ("inference_count", "expected_kept"), [(1, [False, True, True]), (0, [True, True, True])]
)
def test_brief_track_that_the_context_encoder_missed_is_no_evidence_of_a_subject(
    confident_classifier, inference_count, expected_kept
):
    brief_count = round(0.7 / SECONDS_PER_PTS)
    context = {"context_features": np.ones(CONTEXT_FEATURE_COUNT), "context_sample_count": 1}
    people = [
        [make_track(0, brief_count)],
        [make_track(0, brief_count, 100, **context)],
        [make_track(0, 200, 500)],
    ]
    scan = replace(make_scan(), inference_count=inference_count)
    probabilities = confident_classifier.predict_probabilities(scan, people)
    assert (probabilities > 0.5).tolist() == expected_kept


def test_posed_group_is_kept_but_not_an_audience_or_an_onlooker():
    def make_faces(count, score=0.93, yaw=0.02, scale=1):
        people = [[make_track(0, 1, x=70 * index)] for index in range(count)]
        for (track,) in people:
            track.scores[:], track.attributes[:, YAW] = score, yaw
            track.boxes[:] *= scale
        return people

    photo_scan = replace(make_scan(sample_count=1), size=(1024, 680))
    people = make_faces(13) + make_faces(1, scale=0.3)
    probabilities = load_classifier(None).predict_probabilities(photo_scan, people)
    assert (probabilities > 0.5).tolist() == [True] * 13 + [False]
    people = make_faces(8) + make_faces(1, yaw=0.15)
    assert detect_posed_group(people).tolist() == [True] * 8 + [False]
    for audience in (
        make_faces(13, score=0.87),
        make_faces(13, yaw=0.1),
        make_faces(6) + make_faces(9, scale=0.4),
    ):
        assert not detect_posed_group(audience).any()


def make_hidden_person(human_probability, start=10, **fields):
    track = make_track(start, start + 7, human_probability=human_probability)
    return PersonCandidate([track], 0.1, "hide", **fields)


def is_retained(person, *others):
    return person in drop_isolated_false_positives([person, *others], SECONDS_PER_PTS)


def test_doubtful_face_is_dropped_only_without_a_nearby_passer_by():
    assert not is_retained(make_hidden_person(0.4), make_hidden_person(0.4))
    assert is_retained(make_hidden_person(0.4), make_hidden_person(0.99, start=35))
    assert not is_retained(make_hidden_person(0.4), make_hidden_person(0.99, start=90))
    assert is_retained(make_hidden_person(0.9))


@pytest.mark.parametrize(
    "fields", [{"by": "everyone"}, {"by": "cast"}, {"may_be_ordered_hidden": True}]
)
def test_doubtful_face_under_a_hide_rule_is_retained(fields):
    assert is_retained(make_hidden_person(0.4, **fields))
