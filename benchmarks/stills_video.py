"""Join WIDER FACE photos into a labelled video of drifting 9-frame shots, for `score.py`.

python benchmarks/stills_video.py ../shared/stills OUTPUT_DIRECTORY
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np

WIDTH_PX = 1280
HEIGHT_PX = 1024
SHOT_FRAMES = 9
FRAMES_PER_SECOND = 30
DRIFT_PX_PER_FRAME = np.array([3, 2])
MIN_FACE_PX = 20
INVALID_COLUMN = 7  # of a WIDER FACE annotation


def iter_annotated_photos(stills_directory: Path) -> Iterator[tuple[Path, np.ndarray]]:
    """Yield each photo in `stills_directory` with its (faces, 10) WIDER FACE annotations.

    The columns are x, y, width, height, blur, expression, illumination, invalid, occlusion, pose.
    """
    lines = iter((stills_directory / "wider_face_bbx_gt.txt").read_text().splitlines())
    for name in lines:
        rows = [next(lines).split() for _ in range(int(next(lines)))]
        yield stills_directory / name, np.array(rows, float).reshape(-1, 10)


def write_stills_video(stills_directory: Path, output_directory: Path) -> None:
    """Write stills.mp4 and its label file to `output_directory`, from `stills_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    max_photo_size = (WIDTH_PX, HEIGHT_PX) - DRIFT_PX_PER_FRAME * SHOT_FRAMES
    labels = []
    with av.open(str(output_directory / "stills.mp4"), "w") as output:
        options = {"crf": "16", "preset": "veryfast"}
        stream = output.add_stream("libx264", FRAMES_PER_SECOND, options)
        stream.codec_context.width, stream.codec_context.height = WIDTH_PX, HEIGHT_PX
        for shot_index, (path, faces) in enumerate(iter_annotated_photos(stills_directory)):
            photo = cv2.imread(str(path))
            scale = min(*(max_photo_size / photo.shape[1::-1]), 1)
            photo = cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            boxes = np.hstack([faces[:, :2], faces[:, :2] + faces[:, 2:4]]) * scale
            is_large_enough = faces[:, 2:4].min(axis=1) * scale >= MIN_FACE_PX
            scored_boxes = boxes[(faces[:, INVALID_COLUMN] == 0) & is_large_enough]
            for index in range(SHOT_FRAMES):
                x, y = (max_photo_size - photo.shape[1::-1]) // 2 + DRIFT_PX_PER_FRAME * index
                image = np.zeros((HEIGHT_PX, WIDTH_PX, 3), np.uint8)
                image[y : y + photo.shape[0], x : x + photo.shape[1]] = photo
                output.mux(stream.encode(av.VideoFrame.from_ndarray(image, "bgr24")))
                if index in (0, SHOT_FRAMES - 1):
                    shifted = np.round(scored_boxes + np.array([x, y, x, y])).astype(int).tolist()
                    frame_index = shot_index * SHOT_FRAMES + index
                    labels.append(
                        {"frame": frame_index, "subject": [], "unsure": [], "passerby": shifted}
                    )
        output.mux(stream.encode())
    label_file = {"video": "stills.mp4", "frames": labels}
    (output_directory / "stills.labels.json").write_text(json.dumps(label_file))


if __name__ == "__main__":
    write_stills_video(Path(sys.argv[1]), Path(sys.argv[2]))
