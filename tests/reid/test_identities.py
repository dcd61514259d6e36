"""Tracklet linking, identity merging, and the paths that extend a person's tracks."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from synthetic_people import make_scan, make_track

from blurguard.reid.candidate import PersonCandidate
from blurguard.reid.identities import interpolate_gaps, merge_identities
from blurguard.reid.linking import DisjointSet, LinkingConfig, link_tracks
from blurguard.tracking.cooccurrence import is_cooccurring
from blurguard.tracking.edges import extend_tracks_at_edges

FACE_THRESHOLDS = SimpleNamespace(match_similarity=0.4, mismatch_similarity=0.2)


def make_candidate(probability, *track_arguments, **track_fields):
    track = make_track(*track_arguments, **track_fields)
    return PersonCandidate([track], probability, "keep" if probability > 0.5 else "hide")


def summarize_merge(*people, face_embedder=None):
    """Return the sorted (verdict, track count) of each identity, with a cut at pts 50."""
    merged = merge_identities(list(people), make_scan(cuts=[50]), face_embedder)
    return sorted((person.verdict, len(person.tracks)) for person in merged)


def test_disjoint_set_lists_members_in_merge_order():
    groups = DisjointSet("abcd")
    groups.merge("c", "a")
    groups.merge("a", "b")
    assert groups.list_subsets() == [["c", "a", "b"], ["d"]]
    assert groups.get_subset("b") is groups.get_subset("c")


def test_fragments_and_a_duplicate_track_are_linked():
    duplicate = replace(make_track(5, 25, x=310), face_probability=0.6)
    scan = make_scan(make_track(0, 30), duplicate, make_track(40, 70, x=320))
    assert len(link_tracks(scan)) == 1
    assert len(link_tracks(scan, config=LinkingConfig(max_gap_seconds=0.5))) == 2


def test_cooccurring_faces_are_never_merged_even_in_uniform():
    assert len(link_tracks(make_scan(make_track(0, 30), make_track(0, 30, x=330)))) == 2
    twins = make_candidate(0.9, 0, 40), make_candidate(0.9, 10, 45, x=450)
    assert summarize_merge(*twins) == [("keep", 1)] * 2


@pytest.mark.parametrize("seed", range(10))
def test_no_identity_has_cooccurring_tracks(seed):
    rng = np.random.default_rng(seed)
    tracks = [
        make_track(start, start + rng.integers(2, 30), 40 * rng.integers(8))
        for start in np.sort(rng.integers(0, 170, 25))
    ]
    scan = make_scan(*tracks)
    candidates = [PersonCandidate(linked, 0.9, "keep") for linked in link_tracks(scan)]
    people = merge_identities(candidates, scan)
    track_ids = [id(track) for person in people for track in person.tracks]
    assert sorted(track_ids) == sorted(map(id, tracks))
    for person in people:
        for index, track in enumerate(person.tracks):
            assert not any(is_cooccurring([track], [other]) for other in person.tracks[:index])


def test_similarity_to_a_subject_uncovers_a_close_call_after_a_cut():
    subject, close_call = make_candidate(0.9, 0, 40), make_candidate(0.4, 60, 70)
    assert summarize_merge(subject, close_call) == [("keep", 2)]
    assert len(subject.tracks) == len(close_call.tracks) == 1  # the inputs are unchanged


def test_similarity_uncovers_nobody_improbable_in_uniform_or_with_another_face():
    subject = make_candidate(0.9, 0, 40)
    assert ("hide", 1) in summarize_merge(subject, make_candidate(0.06, 60, 70))
    teammate = make_candidate(0.9, 0, 40, x=450)
    assert ("hide", 1) in summarize_merge(subject, teammate, make_candidate(0.4, 60, 70))
    first_embedding, second_embedding = np.eye(2)
    assert ("hide", 1) in summarize_merge(
        make_candidate(0.9, 0, 40, embeddings=[first_embedding]),
        make_candidate(0.4, 60, 70, embeddings=[second_embedding]),
        face_embedder=FACE_THRESHOLDS,
    )


@pytest.mark.parametrize("verdict_origin", ["model", "cast"])
def test_naming_someone_does_not_uncover_a_similar_person(verdict_origin):
    neighbor = replace(make_candidate(0.3, 0, 40, x=450), by=verdict_origin)
    people = make_candidate(0.9, 0, 40), neighbor, make_candidate(0.4, 60, 90)
    assert ("keep", 1) in summarize_merge(*people)


def test_short_gap_is_interpolated_but_not_a_long_gap_or_a_cut():
    tracks = [
        make_track(0, 10),
        make_track(20, 48, x=340),
        make_track(52, 60),
        make_track(100, 110),
    ]
    paths = interpolate_gaps(tracks, make_scan(cuts=[50]))
    assert [pts.tolist() for pts, _ in paths] == [[9, 20]]


def test_track_at_the_frame_edge_is_extended_but_not_past_a_cut():
    scan, edge_track = make_scan(cuts=[42]), make_track(20, 40, x=600)
    scan.camera_motion[:, 0, 2] = 3
    (pts_before, boxes_before), (pts_after, boxes_after) = extend_tracks_at_edges(
        [edge_track], scan
    )
    assert pts_before.tolist() == [16, 17, 18, 19, 20]
    assert pts_after.tolist() == [39, 40, 41]
    assert boxes_before[[0, -1], 0].tolist() == [588, 600]
    assert boxes_after[:, 0].tolist() == [600, 603, 606]
    assert not list(extend_tracks_at_edges([make_track(20, 40, x=300)], scan))
