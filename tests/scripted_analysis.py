"""Replacements for the expensive stages of the analysis.

`patch_analysis` scripts the people of a small synthetic video with three textured boxes as faces.
`patch_scan_cache` keeps the real analysis, but scans each file only once per test process.
`patch_encoder` writes a JSON summary of what a video would show, instead of the video.
"""

import json
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
from helpers import measure_detail_retention, read_frames

from blurguard.media.writer import WriteResult
from blurguard.pipeline.segments import scan_in_segments
from blurguard.recognition.gallery import crop_person
from blurguard.reid.candidate import PersonCandidate
from blurguard.tracking.scan import Scan

FRAME_SIZE_PX = (288, 96)
FRAME_COUNT = 30
FRAME_RATE = 10
FACE_SPACING_PX = 96
MIN_OVERLAP_FRAMES = 4  # `MatchingConfig.min_co_occurrence_seconds` at `FRAME_RATE`
FACE_BOXES = [
    np.array([30 + FACE_SPACING_PX * index, 30, 66 + FACE_SPACING_PX * index, 70])
    for index in range(3)
]
ALL_FRAMES = range(FRAME_COUNT)

_SCAN_CACHE = {}


def write_video(path):
    """Write the synthetic video to `path`, and return `path`."""
    image = np.full((*FRAME_SIZE_PX[::-1], 3), 128, np.uint8)
    for seed, (x1, y1, x2, y2) in enumerate(FACE_BOXES):
        blocks = np.random.default_rng(seed).integers(0, 255, (10, 9, 1))
        image[y1:y2, x1:x2] = blocks.repeat(4, axis=0).repeat(4, axis=1)
    with av.open(str(path), "w") as output:
        stream = output.add_stream("libx264", FRAME_RATE)
        stream.codec_context.width, stream.codec_context.height = FRAME_SIZE_PX
        for _ in ALL_FRAMES:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        output.mux(stream.encode(None))
    return path


def make_person(face_index, verdict, frames=ALL_FRAMES, shift=0, **candidate_fields):
    """Return one scripted person. `shift` is an x offset in pixels, for all frames or per frame."""
    boxes = FACE_BOXES[face_index] + np.reshape(shift, (-1, 1)) * np.array([1, 0, 1, 0])
    return verdict, np.array(frames), np.broadcast_to(boxes, (len(frames), 4)), candidate_fields


def sample_random_people(rng):
    """Return each face as one or two people, with random frame ranges, offsets and verdicts."""
    people = []
    for face_index in rng.permutation(len(FACE_BOXES)):
        start, split, end = rng.integers((0, 8, 24), (6, 22, FRAME_COUNT + 1))
        is_split = rng.random() < 0.4
        frame_ranges = [range(start, split), range(split, end)] if is_split else [range(start, end)]
        for frames in frame_ranges:
            verdict = str(rng.choice(["keep", "keep", "hide"]))
            people.append(make_person(face_index, verdict, frames, rng.integers(-3, 4)))
    return people


def patch_analysis(monkeypatch, get_people):
    """Replace detection and classification with `get_people()`, a list of `make_person` results."""

    def scan_without_faces(media, *_):
        pts = np.array([frame.pts for frame in media.iter_frames()])
        return Scan(FRAME_SIZE_PX, 1, FRAME_COUNT, pts, np.zeros(0), np.zeros(0, int), [])

    def classify_by_script(media, scan, models, settings, known_people):
        people = []
        for verdict, frames, boxes, candidate_fields in get_people():
            path = scan.pts[frames], boxes.astype(float)
            people.append(PersonCandidate([], 0.1, verdict, extra_paths=[path], **candidate_fields))
        if settings.everyone:
            return [replace(person, verdict="hide", by="everyone") for person in people]
        return people

    monkeypatch.setattr("blurguard.pipeline.analyze.scan_in_segments", scan_without_faces)
    monkeypatch.setattr("blurguard.pipeline.analyze.classify_people", classify_by_script)


def patch_encoder(monkeypatch, before_encoding=lambda: None):
    """Make each render of the synthetic video write what `read_output_summary` returns."""

    def write_summary(job, video, renderer, observe_frames, path, on_fraction):
        before_encoding()
        plan = renderer.plan
        kept, hidden = ([set() for _ in FACE_BOXES] for _ in range(2))
        for person in list_faces(plan):
            frames_by_face = hidden if person.hidden else kept
            frames_by_face[get_face_index(person)] |= list_frame_indexes(plan, person)
        summary = {
            "visible_frames": list(map(_list_visible_frames, kept, hidden)),
            "region_x1": sorted(
                person.tracks[0][0][1] for person in plan.people if person.kind == "region"
            ),
            "style": job.settings.style,
            "cover": job.settings.cover,
            "only_subjects": job.settings.only_subjects,
        }
        path.write_text(json.dumps(summary))
        return WriteResult([])

    def create_renderer(media, plan, *_):
        return SimpleNamespace(plan=plan, notices=[], has_prepass=False, close=lambda: None)

    monkeypatch.setattr("blurguard.pipeline.render.create_renderer", create_renderer)
    monkeypatch.setattr("blurguard.pipeline.render._encode_video", write_summary)


def _list_visible_frames(kept_frames, hidden_frames):
    """A kept box lifts a mask, unless they overlap as briefly as at an identity switch."""
    overlap = kept_frames & hidden_frames
    return [
        frame
        for frame in ALL_FRAMES
        if frame not in hidden_frames or overlap >= {*range(frame, frame + MIN_OVERLAP_FRAMES)}
    ]


def read_output_summary(path):
    """Return the `visible_frames`, `region_x1` and options of an output of `patch_encoder`."""
    summary = SimpleNamespace(**json.loads(path.read_text()))
    summary.visible_frames = list(map(set, summary.visible_frames))
    return summary


class _CropRecorder:
    """A `TrackObserver` that retains every crop, so that any references can be applied later."""

    capture = staticmethod(crop_person)

    def summarize(self, crops):
        return crops


def patch_scan_cache(monkeypatch):
    """Make analyses of one file's content share one real scan. All later stages still run."""

    def scan_with_cache(media, sha256, analysis_key, models, *arguments):
        key = sha256, models.context_encoder, models.face_embedder
        if not sha256:
            return scan_in_segments(media, sha256, analysis_key, models, *arguments)
        if key not in _SCAN_CACHE:
            recording_models = replace(models, observer=_CropRecorder())
            _SCAN_CACHE[key] = scan_in_segments(
                media, sha256, analysis_key, recording_models, *arguments
            )
        scan, observer = _SCAN_CACHE[key], models.observer
        tracks = [
            replace(track, observations=observer.summarize(track.observations) if observer else ())
            for track in scan.tracks
        ]
        return replace(scan, tracks=tracks)

    monkeypatch.setattr("blurguard.pipeline.analyze.scan_in_segments", scan_with_cache)


def get_face_index(person):
    """Return the index into `FACE_BOXES` at which the plan's `person` starts."""
    return person.tracks[0][0][1] // FACE_SPACING_PX


def list_faces(plan):
    """Return the people of `plan` who are neither regions nor clear areas."""
    return [person for person in plan.people if person.kind == "face"]


def find_person(plan, face_index):
    """Return the only person of `plan` who starts at `FACE_BOXES[face_index]`."""
    (match,) = (person for person in list_faces(plan) if get_face_index(person) == face_index)
    return match


def list_frame_indexes(plan, person):
    """Return the set of frame indexes that the tracks of `person` cover."""
    pts_by_frame = {index: plan.source.to_pts(Fraction(index, FRAME_RATE)) for index in ALL_FRAMES}
    return {
        index
        for index, pts in pts_by_frame.items()
        if any(track[0][0] <= pts <= track[-1][0] for track in person.tracks)
    }


def measure_visible_frames(source, output):
    """Return, for each face, the set of frame indexes of `output` in which it is not redacted."""
    original, frames = read_frames(source)[0], read_frames(output)
    return [
        {
            index
            for index in ALL_FRAMES
            if measure_detail_retention(original, frames[index], box) > 0.3
        }
        for box in FACE_BOXES
    ]


def edit_verdict_in_file(path, person_id, verdict):
    """Change one verdict in the plan file at `path` and nothing else, as a text editor would."""
    document = json.loads(path.read_text())
    next(person for person in document["people"] if person["id"] == person_id)["verdict"] = verdict
    path.write_text(json.dumps(document, indent=1))
