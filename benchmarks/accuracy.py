"""Score rendered clips and photos, each with models that were not trained on its recording.

    python benchmarks/accuracy.py ../shared WORK [--offline]

The output layer, thresholds and false-positive filter are refitted for each of six folds. The
clips in set-aside.txt are also scored with models fitted to all the others. --offline disables
DINOv2. WORK receives the models and the outputs.
"""

import argparse
import json
import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np
from labelled_photos import write_labeled_photos

import blurguard
from blurguard.detection.preprocessing import crop_square
from blurguard.detection.yunet import YUNET
from blurguard.features import dinov2
from blurguard.media.source import open_media
from blurguard.plan.timeline import Timeline
from blurguard.runtime.tuning import configure_process
from blurguard.utils.geometry import compute_box_sizes, compute_centers, compute_iou

HELD_OUT_CLIPS = set(Path(__file__).with_name("set-aside.txt").read_text().split())
SUBJECT_COUNTS = json.loads(Path(__file__).with_name("people.json").read_text())["subjects"]
FOLD_COUNT = 6
MIN_MATCH_IOU = 0.3
LIGHTNESS_BIN_EDGES = (30, 50)  # CIE L* at the center of a face in the source


def fit_folds(shared_directory: Path, work_directory: Path) -> dict[str, int]:
    """Write each fold's models under `work_directory`, and return each file's fold by stem."""
    from blurguard.pipeline.models import load_model_bundle
    from blurguard.training.dataset import split_folds
    from blurguard.training.dnn_crf import FULL_PRESET, simulate_examples, train_ensemble
    from blurguard.training.labels import load_clips
    from blurguard.training.trainer import fit_and_save

    inputs = [shared_directory / "footage", work_directory / "photos"]
    models = load_model_bundle(blurguard.Settings())
    clips = load_clips(inputs, models) + load_clips(inputs, models, augmented=True)
    network = train_ensemble(simulate_examples(FULL_PRESET.scene_count), FULL_PRESET)
    fold_by_stem = {}
    for fold, (train_indexes, held_out_indexes) in enumerate(split_folds(clips, FOLD_COUNT)):
        fold_clips = [clips[index] for index in train_indexes]
        fit_and_save(network, fold_clips, work_directory / f"fold{fold}")
        fold_by_stem |= {clips[index].path.stem: fold for index in held_out_indexes}
    training_clips = [clip for clip in clips if clip.path.stem not in HELD_OUT_CLIPS]
    fit_and_save(network, training_clips, work_directory / "set-aside")
    return fold_by_stem


def score_file(
    shared_directory: Path,
    label_path: Path,
    model_directory: Path,
    output_directory: Path,
    offline: bool,
) -> dict:
    """Process the media of `label_path`; return `score.py`'s tally and per-person statistics."""
    sys.path.insert(0, str(shared_directory / "bench"))
    import score

    if offline:
        dinov2.load_context_encoder = lambda *_: None
    label_file = json.loads(label_path.read_text())
    source = label_path.with_name(label_file["video"])
    settings = blurguard.Settings(models=model_directory, overwrite=True)
    (result,) = blurguard.process(source, output_directory, settings)
    assert result.ok, f"{source}: {result.error}"
    plan, media = blurguard.Plan.load(result.plan), open_media(source)
    labels_by_index = {labels["frame"]: labels for labels in label_file["frames"]}
    tally, faces, subject_votes, unsure_ids = score.Tally(), [], defaultdict(int), set()
    frame_pairs = zip(media.iter_frames(), open_media(result.output).iter_frames(), strict=True)
    for index, (frame, output_frame) in enumerate(frame_pairs):
        if not (labels := labels_by_index.get(index)):
            continue
        images = frame.to_bgr(media.size), output_frame.to_bgr(media.size)
        gray_images = [np.float32(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)) for image in images]
        faces += measure_faces(score, images[0], gray_images, labels)
        score.score_frame(*gray_images, labels, tally)
        for face in Timeline(plan.people).query(frame.pts):
            for kind, vote in (("subject", 1), ("passerby", -1), ("unsure", 0)):
                ious = compute_iou(np.array(face.box), np.reshape(labels[kind], (-1, 4)))
                if (ious > MIN_MATCH_IOU).any():
                    subject_votes[face.person.id] += vote
                    if kind == "unsure":
                        unsure_ids.add(face.person.id)
    if plan.source.frames > 1:
        tally = score.score_clip(label_path, output_directory)
    kept_count = misclassified_count = 0
    for person in plan.people:
        votes = subject_votes[person.id]
        kept_count += not person.hidden and (votes != 0 or person.id not in unsure_ids)
        misclassified_count += votes != 0 and (votes > 0) == person.hidden
    return {
        **vars(tally),
        "name": source.stem,
        "faces": faces,
        "flips": misclassified_count,
        "count": [kept_count, SUBJECT_COUNTS.get(source.name)],
        "copied": result.copied_frames == result.frames,
        "flagged": result.needs_review,
    }


def measure_faces(score, image: np.ndarray, gray_images: list, labels: dict) -> list[tuple]:
    """Return (lightness, label, is visible in the output) for each face that `score` scores.

    `image` is the BGR source frame; `gray_images` holds the source and the output frame.
    """
    faces = []
    for kind in ("subject", "passerby"):
        for box in labels[kind]:
            before, after = (score.patch(gray_image, box) for gray_image in gray_images)
            if score.detail(before)[score.FACE].std() >= score.FEATURELESS:
                center, size = compute_centers(np.array(box)), compute_box_sizes(np.array(box))
                crop = crop_square(image, center, size / 2, 8)
                lightness = np.median(cv2.cvtColor(crop, cv2.COLOR_BGR2Lab)[..., 0]) / 2.55
                faces.append((lightness, kind, score.still_shows(before, after, score.FACE)))
    return faces


def format_rate(outcomes: Iterable[bool]) -> str:
    outcomes = list(outcomes)
    return f"{100 * np.mean(outcomes):.1f}% of {len(outcomes)}" if outcomes else "-"


def print_report(title: str, rows: list[dict]) -> None:
    def collect_values(key: str) -> list:
        return [value for row in rows for value in row[key]]

    print(f"\n{title}")
    for key in ("exposed", "clear", "marred"):
        print(f"  {key}: {format_rate(collect_values(key))}")
    print(f"  stray: {100 * np.mean(collect_values('stray')):.1f}%")
    print(f"  corrections needed: {np.mean([row['flips'] for row in rows]):.2f} per file")
    counts = [row["count"] for row in rows if row["count"][1] is not None]
    print(f"  kept people counted correctly: {format_rate(kept == true for kept, true in counts)}")
    copied = (row["copied"] for row in rows if row["marred"])
    print(f"  clean clips stream-copied entirely: {format_rate(copied)}")
    print(f"  files flagged: {format_rate(row['flagged'] for row in rows)}")
    flagged = (row["flagged"] for row in rows for is_exposed in row["exposed"] if is_exposed)
    print(f"  exposed faces in flagged files: {format_rate(flagged)}")
    for bin_index, bin_name in enumerate(("dark", "medium", "light")):
        visibility = defaultdict(list)
        for lightness, kind, is_visible in collect_values("faces"):
            if np.digitize(lightness, LIGHTNESS_BIN_EDGES) == bin_index:
                visibility[kind].append(is_visible)
        print(
            f"  {bin_name} faces: passers-by visible {format_rate(visibility['passerby'])}, "
            f"subjects visible {format_rate(visibility['subject'])}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--offline", action="store_true")
    args = parser.parse_args()
    shared_directory, work_directory = args.shared.absolute(), args.work.absolute()
    os.environ["BLURGUARD_MODELS"] = str(shared_directory / "models")
    os.environ["BLURGUARD_HOME"] = str(work_directory / "home")
    write_labeled_photos(shared_directory / "stills", work_directory / "photos")
    folds_path = work_directory / "where.json"
    if not folds_path.exists():
        folds_path.write_text(json.dumps(fit_folds(shared_directory, work_directory)))
    fold_by_stem = json.loads(folds_path.read_text())
    for model_directory in (*work_directory.glob("fold?"), work_directory / "set-aside"):
        shutil.copyfile(shared_directory / "models" / YUNET.file, model_directory / YUNET.file)

    def get_stem(label_path: Path) -> str:
        return label_path.name.split(".")[0]

    def assign_folds(label_paths: list[Path]) -> list[tuple[Path, str]]:
        return [(path, f"fold{fold_by_stem[get_stem(path)]}") for path in label_paths]

    clip_labels = sorted((shared_directory / "footage").glob("*.labels.json"))
    photo_labels = sorted((work_directory / "photos").glob("*.labels.json"))
    held_out_labels = [path for path in clip_labels if get_stem(path) in HELD_OUT_CLIPS]
    jobs_by_title = {
        "Cross-validated clips": assign_folds(clip_labels),
        "Clips set aside": [(path, "set-aside") for path in held_out_labels],
        "Cross-validated photos": assign_folds(photo_labels),
    }
    configure_process()
    for title in jobs_by_title:  # an up-to-date output would not report its copied frames
        shutil.rmtree(work_directory / title, ignore_errors=True)
    with ProcessPoolExecutor(2, get_context("spawn")) as executor:
        for title, jobs in jobs_by_title.items():
            futures = [
                executor.submit(
                    score_file,
                    shared_directory,
                    label_path,
                    work_directory / model_name,
                    work_directory / title,
                    args.offline,
                )
                for label_path, model_name in jobs
            ]
            rows = [future.result() for future in futures]
            print_report(title, rows)
            (work_directory / f"{title}.json").write_text(json.dumps(rows, default=float))


if __name__ == "__main__":
    main()
