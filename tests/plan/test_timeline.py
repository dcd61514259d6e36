"""Seeded property tests of `Timeline` and `split_track`."""

import numpy as np
import pytest
from helpers import generate_random_track

from blurguard.plan.schema import Person
from blurguard.plan.timeline import Timeline
from blurguard.plan.tracks import build_track, split_track

pytestmark = pytest.mark.parametrize("seed", range(12))


def test_timeline_queries_are_correct_in_any_order(seed):
    rng = np.random.default_rng(seed)
    tracks = [
        build_track(track_pts + rng.integers(9000), boxes)
        for track_pts, boxes in (generate_random_track(rng, 6) for _ in range(9))
    ]
    timeline = Timeline(
        Person(id=person_id, verdict="hide", tracks=[track])
        for person_id, track in enumerate(tracks, 1)
    )
    for pts in rng.integers(0, 14000, 60).tolist():
        expected = {
            person_id
            for person_id, track in enumerate(tracks, 1)
            if track[0][0] <= pts <= track[-1][0]
        }
        assert {sample.person.id for sample in timeline.query(pts)} == expected
        has_tracks = any(track[0][0] <= pts + 300 and track[-1][0] >= pts for track in tracks)
        assert timeline.has_tracks_between(pts, pts + 300) == has_tracks


def test_split_track_leaves_no_pts_uncovered(seed):
    rng = np.random.default_rng(seed)
    track = build_track(*generate_random_track(rng, 8))
    pts = int(rng.integers(track[0][0] + 1, track[-1][0] + 1))
    head, tail = split_track(track, pts)
    assert (head[0], tail[-1]) == (track[0], track[-1])
    assert (head[-1][0], tail[0][0]) == (pts - 1, pts)
    Person(id=1, verdict="hide", tracks=[head, tail])  # validates the keyframe order
