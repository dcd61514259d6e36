"""The data flow of the analysis: stages leave their input unchanged, and tracks are freed early."""

import pickle
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import ArraySource
from synthetic_people import make_scan, make_track

from blurguard import Settings
from blurguard.pipeline.analyze import analyze_media, classify_people, filter_scan
from blurguard.pipeline.models import load_model_bundle
from blurguard.plan.tracks import build_track


@pytest.fixture
def media():
    return ArraySource([np.zeros((360, 640, 3), np.uint8)])


def make_face_track(start, stop, x):
    return make_track(start, stop, x, full_frame_scores=(0.9, 0.9))


@pytest.mark.parametrize("everyone", [False, True])
def test_stages_do_not_change_the_scan(media, everyone):
    false_positive = replace(make_track(0, 3, x=100), scores=np.full(3, 0.1), face_probability=0.1)
    tracks = make_face_track(0, 40, 300), false_positive, make_face_track(60, 200, 300)
    scan, settings = make_scan(*tracks, cuts=[50]), Settings(everyone=everyone)
    snapshot = pickle.dumps(scan.tracks)
    filtered_scan = filter_scan(scan, settings)
    filtered_snapshot = pickle.dumps(filtered_scan.tracks)
    people = classify_people(media, filtered_scan, load_model_bundle(settings), settings)
    assert [len(person.tracks) for person in people] == [2]
    assert pickle.dumps(scan.tracks) == snapshot
    assert pickle.dumps(filtered_scan.tracks) == filtered_snapshot


def test_tracks_are_freed_while_the_plan_is_built(media, monkeypatch):
    box_references, live_counts = [], []

    def scan_three_people(*_):
        tracks = [make_face_track(0, 200, x) for x in (100, 300, 500)]
        box_references.extend(weakref.ref(track.boxes) for track in tracks)
        return make_scan(*tracks)

    def count_and_build_track(*arguments):
        live_counts.append(sum(reference() is not None for reference in box_references))
        return build_track(*arguments)

    monkeypatch.setattr("blurguard.pipeline.analyze.scan_in_segments", scan_three_people)
    monkeypatch.setattr("blurguard.pipeline.analyze.build_track", count_and_build_track)
    analyze_media(media, Path(), "", Settings())
    assert live_counts == [3, 2, 1]
