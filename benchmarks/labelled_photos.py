"""Copy the WIDER FACE photos to a directory, each with a label file that marks its subjects.

python benchmarks/labelled_photos.py ../shared/stills OUTPUT_DIRECTORY
"""

import json
import shutil
import sys
from pathlib import Path

from stills_video import INVALID_COLUMN, MIN_FACE_PX, iter_annotated_photos

SUBJECT_ROWS = json.loads(Path(__file__).with_name("photo-subjects.json").read_text())["photos"]


def write_labeled_photos(stills_directory: Path, output_directory: Path) -> None:
    """Copy each photo in `stills_directory` to `output_directory`, with its NAME.labels.json."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for path, annotations in iter_annotated_photos(stills_directory):
        rows_by_kind = SUBJECT_ROWS[path.name]
        labels = {"frame": 0, "subject": [], "passerby": [], "unsure": []}
        for row, annotation in enumerate(annotations.astype(int).tolist()):
            x, y, width, height = annotation[:4]
            if annotation[INVALID_COLUMN] or min(width, height) < MIN_FACE_PX:
                kind = "unsure"
            elif row in rows_by_kind.get("subject", []):
                kind = "subject"
            else:
                kind = "unsure" if row in rows_by_kind.get("unsure", []) else "passerby"
            labels[kind].append([x, y, x + width, y + height])
        shutil.copyfile(path, output_directory / path.name)
        label_file = {"video": path.name, "frames": [labels]}
        (output_directory / f"{path.stem}.labels.json").write_text(json.dumps(label_file))


if __name__ == "__main__":
    write_labeled_photos(Path(sys.argv[1]), Path(sys.argv[2]))
