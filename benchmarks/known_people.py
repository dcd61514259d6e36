"""Score `--keep` and `--hide` with one reference photo, on the clips with two or more subjects.

    python benchmarks/known_people.py ../shared [N]

Each person in people.json is cropped from the labelled frame in which their face is largest. That
frame is not scored, nor is the rest of its shot if they also appear in another. A clip is scanned
once for all its trials, and only its labelled frames are rendered, without encoding. N selects
every Nth clip.
"""

import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from blurguard import Plan, Settings
from blurguard.errors import UsageError
from blurguard.media.frame import ArrayFrame
from blurguard.media.source import open_media
from blurguard.pipeline.analyze import build_plan, classify_people, filter_scan
from blurguard.pipeline.models import load_known_people, load_model_bundle
from blurguard.pipeline.render_options import create_renderer
from blurguard.recognition.gallery import PersonCrop, crop_person
from blurguard.tracking.scan import scan_video
from blurguard.utils.geometry import compute_box_sizes, compute_centers

IDENTITY_FRAMES = json.loads(Path(__file__).with_name("people.json").read_text())["clips"]
REFERENCE_BOX_FACE_SIZES = np.array([-1.4, -1.3, 1.4, 3])  # head and shoulders, as a user crops
BASELINE_TRIAL = "neither"  # scored like --hide, to show whom the classifier hides anyway


class CropCollector:
    """A `TrackObserver` that keeps every crop, so that each trial can select its own."""

    capture = staticmethod(crop_person)

    def summarize(self, crops: list[PersonCrop]) -> list[PersonCrop]:
        return crops


class CachedSource:
    """A `MediaSource` that decodes its video once."""

    def __init__(self, video_path: Path) -> None:
        self._media = open_media(video_path)
        self.frames = list(self._media.iter_frames())

    def __getattr__(self, name: str) -> object:
        return getattr(self._media, name)

    def iter_frames(self, seek_pts: int | None = None) -> Iterator:
        yield from self.frames


class ScannedClip:
    def __init__(self, video_path: Path) -> None:
        self.video_path = video_path
        self.media = CachedSource(video_path)
        self.scan = scan_video(self.media, load_model_bundle(Settings(), CropCollector()))
        self.faces = {frame["frame"]: frame["faces"] for frame in IDENTITY_FRAMES[video_path.name]}
        frames = json.loads(video_path.with_suffix(".labels.json").read_text())["frames"]
        self.labels = {frame["frame"]: frame for frame in frames if frame["frame"] in self.faces}

    def analyze(self, settings: Settings) -> Plan:
        """Return the plan that `settings` give for the cached scan."""
        known_people = load_known_people(settings)
        summarize = known_people.observer.summarize if known_people else lambda crops: ()
        tracks = [
            replace(track, observations=summarize(track.observations)) for track in self.scan.tracks
        ]
        scan = filter_scan(replace(self.scan, tracks=tracks), settings)
        models = load_model_bundle(settings)
        people = classify_people(self.media, scan, models, settings, known_people)
        return build_plan(people, scan, self.media, self.video_path, "")

    def select_scored_frames(self, name: str, reference_index: int) -> list[int]:
        """Return the frame indexes to score for `name`, enrolled from frame `reference_index`."""
        shot_by_index = {
            index: self.scan.shots.get_index(self.media.frames[index].pts) for index in self.labels
        }
        other_shot_indexes = [
            index for index in self.labels if shot_by_index[index] != shot_by_index[reference_index]
        ]
        if any(name in self.faces[index] for index in other_shot_indexes):
            return other_shot_indexes
        return [index for index in self.labels if index != reference_index]

    def render_frames(self, settings: Settings, indexes: list[int]) -> dict[int, list[np.ndarray]]:
        """Return the grayscale source and output image of each frame in `indexes`."""
        renderer = create_renderer(self.media, self.analyze(settings), settings)
        image_pairs = {}
        for index in indexes:
            source_frame = self.media.frames[index]
            source_rgb = cv2.cvtColor(source_frame.to_bgr(self.media.size), cv2.COLOR_BGR2RGB)
            frame = ArrayFrame(source_frame.pts, source_rgb.copy())
            renderer.render_frame(frame)
            image_pairs[index] = [
                np.float32(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY))
                for rgb in (source_rgb, frame.pixels)
            ]
        return image_pairs

    def build_expected_labels(self, index: int, name: str, keep: bool) -> dict:
        """Return frame `index`'s labels when only `name` is kept (if `keep`), or is hidden."""
        labels = self.labels[index]
        named_boxes = [box for box in labels["subject"] if box == self.faces[index].get(name)]
        other_boxes = [box for box in labels["subject"] if box not in named_boxes]
        if keep:
            return labels | {"subject": named_boxes, "passerby": other_boxes + labels["passerby"]}
        return labels | {"subject": other_boxes, "passerby": named_boxes}


def write_references(video_path: Path, output_directory: Path) -> Iterator[tuple[str, int, Path]]:
    """Yield (name, frame index, photo path) for each person whose photo BlurGuard accepts."""
    frames, media = IDENTITY_FRAMES[video_path.name], open_media(video_path)
    largest_face_frames = {
        name: max(
            (labels for labels in frames if name in labels["faces"]),
            key=lambda labels: compute_box_sizes(np.array(labels["faces"][name])),
        )
        for name in dict.fromkeys(name for labels in frames for name in labels["faces"])
    }
    last_index = max(labels["frame"] for labels in largest_face_frames.values())
    for index, frame in enumerate(islice(media.iter_frames(), last_index + 1)):
        for name, labels in largest_face_frames.items():
            if labels["frame"] != index:
                continue
            box = np.array(labels["faces"][name])
            offsets = compute_box_sizes(box) * REFERENCE_BOX_FACE_SIZES
            x1, y1, x2, y2 = np.maximum(np.tile(compute_centers(box), 2) + offsets, 0).astype(int)
            photo_path = output_directory / f"{video_path.stem} {name}.jpg"
            cv2.imwrite(str(photo_path), frame.to_bgr(media.size)[y1:y2, x1:x2])
            try:
                load_known_people(Settings(keep=[photo_path]))
            except UsageError as error:
                print(f"rejected: {error}")
            else:
                yield name, index, photo_path


def format_tally(tally) -> str:
    return "   ".join(
        f"{metric} {sum(faces):3} of {len(faces):<4} {sum(faces) / max(len(faces), 1):6.1%}"
        for metric, faces in (("exposed", tally.exposed), ("clear", tally.clear))
    )


def main(shared_directory: Path, work_directory: Path, clip_stride: int = 1) -> None:
    sys.path.insert(0, str(shared_directory / "bench"))
    from score import Tally, score_frame

    video_names = list(IDENTITY_FRAMES)[::clip_stride]
    video_paths = [shared_directory / "footage" / name for name in video_names]
    references = {path: list(write_references(path, work_directory)) for path in video_paths}
    totals, false_match_count = defaultdict(Tally), 0
    for video_path in video_paths:
        clip = ScannedClip(video_path)
        baseline_pairs = clip.render_frames(Settings(), list(clip.labels))
        for name, reference_index, photo_path in references[video_path]:
            indexes = clip.select_scored_frames(name, reference_index)
            trials = {
                "--keep": clip.render_frames(Settings(everyone=True, keep=[photo_path]), indexes),
                "--hide": clip.render_frames(Settings(hide=[photo_path]), indexes),
                BASELINE_TRIAL: baseline_pairs,
            }
            for trial, image_pairs in trials.items():
                tally = Tally()
                for index in indexes:
                    labels = clip.build_expected_labels(index, name, keep=trial == "--keep")
                    score_frame(*image_pairs[index], labels, tally)
                print(f"{photo_path.stem:44}{trial:9}{format_tally(tally)}", flush=True)
                totals[trial].exposed += tally.exposed
                totals[trial].clear += tally.clear
        impostor_photos = [
            photo_path
            for other_path in video_paths
            if other_path != video_path
            for *_, photo_path in references[other_path]
        ]
        plan = clip.analyze(Settings(everyone=True, keep=impostor_photos))
        false_match_count += sum(not person.hidden for person in plan.people)
    for trial, total in totals.items():
        print(f"{'all':44}{trial:9}{format_tally(total)}")
    photo_count = sum(map(len, references.values()))
    print(
        f"people uncovered by {photo_count} photos, each tried on every other clip: "
        f"{false_match_count}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1]), Path(temporary_directory), *map(int, sys.argv[2:]))
