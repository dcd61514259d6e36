"""Measure the recall of `verify` on the labelled faces that a run exposed, and its false alarms.

    python benchmarks/audit.py ../shared WORK

WORK is the directory that accuracy.py wrote. Every clip with an exposed face is audited, and every
eighth of the others. A finding on a labelled frame is a false alarm if it overlaps no label.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

import blurguard
from blurguard.media.source import hash_source, open_media
from blurguard.plan.storage import find_latest_stored_plan
from blurguard.plan.tracks import interpolate_keyframe
from blurguard.utils.geometry import compute_iou

RUN_TITLE = "Cross-validated clips"
CLIP_STRIDE = 8
MIN_MATCH_IOU = 0.2
TIME_TOLERANCE_SECONDS = 0.1


def main(shared_directory: Path, work_directory: Path) -> None:
    sys.path.insert(0, str(shared_directory / "bench"))
    import score

    os.environ["BLURGUARD_MODELS"] = str(shared_directory / "models")
    os.environ["BLURGUARD_HOME"] = str(work_directory / "home")
    # accuracy.py runs these clips again with other models, which replaces their stored plans.
    held_out_names = Path(__file__).with_name("set-aside.txt").read_text().split()
    rows = json.loads((work_directory / f"{RUN_TITLE}.json").read_text())
    rows = [row for row in rows if row["name"] not in held_out_names]
    names = [
        row["name"]
        for index, row in enumerate(rows)
        if any(row["exposed"]) or index % CLIP_STRIDE == 0
    ]
    exposure_hits, finding_count, false_alarm_count, minutes = [], 0, 0, 0.0
    for name in names:
        label_path = shared_directory / "footage" / f"{name}.labels.json"
        label_file = json.loads(label_path.read_text())
        source = label_path.with_name(label_file["video"])
        output = work_directory / RUN_TITLE / source.name
        plan = blurguard.Plan.load(find_latest_stored_plan(hash_source(source)))
        findings = blurguard.verify(output, plan)
        frame_pts = [frame.pts for frame in open_media(source).iter_frames()]
        frame_indexes = {labels["frame"] for labels in label_file["frames"]}
        before, after = (score.frames_at(path, frame_indexes) for path in (source, output))
        false_alarms = set()
        for labels in label_file["frames"]:
            frame_index = labels["frame"]
            pts = frame_pts[frame_index]
            finding_boxes = {
                index: np.array(interpolate_keyframe(finding.track, pts)[1:])
                for index, finding in enumerate(findings)
                if finding.start - TIME_TOLERANCE_SECONDS
                <= plan.source.to_seconds(pts)
                <= finding.end + TIME_TOLERANCE_SECONDS
            }
            boxes = np.reshape(labels["passerby"] + labels["subject"] + labels["unsure"], (-1, 4))
            for index, box in finding_boxes.items():
                if not (compute_iou(box, boxes) > MIN_MATCH_IOU).any():
                    false_alarms.add(index)
            for face in labels["passerby"]:
                tally, face_labels = score.Tally(), labels | {"passerby": [face]}
                score.score_frame(before[frame_index], after[frame_index], face_labels, tally)
                if any(tally.exposed):
                    ious = (compute_iou(box, np.array(face)) for box in finding_boxes.values())
                    exposure_hits.append(any(iou > MIN_MATCH_IOU for iou in ious))
        finding_count += len(findings)
        false_alarm_count += len(false_alarms)
        minutes += plan.source.to_seconds(plan.source.end) / 60
    print(
        f"found {sum(exposure_hits)} of {len(exposure_hits)} exposed faces, "
        f"in {minutes:.1f} minutes"
    )
    print(
        f"per minute: {finding_count / minutes:.1f} findings, "
        f"{false_alarm_count / minutes:.1f} false alarms"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute())
