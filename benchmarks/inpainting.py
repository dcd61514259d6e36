"""Composite a pedestrian over empty footage, inpaint them, and compare with the ground truth.

    python benchmarks/inpainting.py ../shared WORK [CAMERA...]

CAMERA is still, pan or walking. The pedestrian is the sample's passer-by with drawn limbs.
BlurGuard gets only the composited video, and detects and segments the person itself.
`cv2.inpaint` is given the ground-truth mask.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np

import blurguard
from blurguard.media.source import open_media

sys.path.insert(0, str(Path(__file__).parents[1] / "samples"))
from make_sample import composite_sprite, load_passerby_sprite, scale_sprite

FRAME_SIZE_PX = (848, 480)
FRAMES_PER_SECOND = 30
CROSSING_FRAMES = 115  # a longer clip is crossed several times


def iter_images(path: Path) -> Iterator[np.ndarray]:
    media = open_media(path)
    return (frame.to_bgr(media.size) for frame in media.iter_frames())


def open_backgrounds(shared_directory: Path) -> dict[str, Iterator[np.ndarray]]:
    """Return BGR images by camera motion.

    "still" and "pan" are crops of a tripod shot that exclude its people and statues.
    """

    def iter_crops(pan_px_per_frame: float) -> Iterator[np.ndarray]:
        images = iter_images(shared_directory / "footage" / "opera-house-walkway.mp4")
        for index, image in enumerate(images):
            transform = np.array([[0.75, 0, pan_px_per_frame * index], [0, 0.75, 100]])
            flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
            yield cv2.warpAffine(image, transform, FRAME_SIZE_PX, flags=flags)

    walking = iter_images(shared_directory / "camera-files" / "gopro-hero7-gpmf.mp4")
    return {"still": iter_crops(0), "pan": iter_crops(2.4), "walking": walking}


def draw_pedestrian(upper_body: np.ndarray, gait_radians: float) -> np.ndarray:
    """Return an RGBA sprite of `upper_body` with a torso, and limbs at phase `gait_radians`."""
    height, width = upper_body.shape[:2]
    sprite = np.zeros((int(2.9 * height), 2 * width, 4), np.float32)
    pelvis = np.array([width, 1.5 * height])
    for side, shade in ((-1, 0.16), (1, 0.22)):
        foot_x = side * (0.15 + 0.3 * np.sin(gait_radians)) * width
        foot = (pelvis + np.array([foot_x, 1.28 * height])).astype(int).tolist()
        hip = (pelvis + np.array([side * 0.2 * width, 0])).astype(int).tolist()
        cv2.line(sprite, hip, foot, (shade, shade, 0.3, 1), width // 3)
    torso = cv2.resize(upper_body[-height // 12 :], (width, int(0.65 * height)))
    sprite[: height + len(torso), width // 2 : width // 2 + width] = np.vstack([upper_body, torso])
    return sprite


def write_clip(
    background: Iterator[np.ndarray], path: Path
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Write the composited video to `path`; return the background images and the person masks."""
    ground_truth, masks = [], []
    upper_body = scale_sprite(load_passerby_sprite(), 0.17)
    with av.open(str(path), "w") as output:
        options = {"crf": "12", "preset": "veryfast"}
        stream = output.add_stream("libx264", FRAMES_PER_SECOND, options)
        stream.codec_context.width, stream.codec_context.height = FRAME_SIZE_PX
        for index, image in enumerate(background):
            sprite = draw_pedestrian(upper_body, index / 5)
            white_sprite = np.dstack([np.ones_like(sprite[..., :3]), sprite[..., 3]])
            position = 940 - 9 * (index % CROSSING_FRAMES), 440 + 3 * np.sin(index / 2.5)
            rgb = np.float32(image[..., ::-1]) / 255
            matte = np.zeros(image.shape, np.float32)
            composite_sprite(rgb, sprite, *position)
            composite_sprite(matte, white_sprite, *position)
            frame = av.VideoFrame.from_ndarray(np.uint8(rgb * 255 + 0.5), "rgb24")
            output.mux(stream.encode(frame))
            ground_truth.append(image)
            masks.append(matte[..., 0] > 0.05)
        output.mux(stream.encode())
    return ground_truth, masks


def measure_error(
    images: list[np.ndarray], ground_truth: list[np.ndarray], masks: list[np.ndarray]
) -> str:
    """Return the PSNR within `masks`, and flicker: the error's mean change between frames."""
    errors = [np.float32(image) - true for image, true in zip(images, ground_truth, strict=True)]
    squared = np.concatenate([error[mask] ** 2 for error, mask in zip(errors, masks, strict=True)])
    changes = [
        np.abs(errors[index] - errors[index - 1])[masks[index] & masks[index - 1]]
        for index in range(1, len(errors))
    ]
    psnr = 10 * np.log10(255**2 / squared.mean())
    return f"{psnr:.1f} dB, flicker {np.concatenate(changes).mean():.1f}"


def main(shared_directory: Path, work_directory: Path, *cameras: str) -> None:
    work_directory.mkdir(parents=True, exist_ok=True)
    settings = blurguard.Settings(
        everyone=True, style="inpaint", overwrite=True, models=shared_directory / "models"
    )
    for camera, background in open_backgrounds(shared_directory).items():
        if cameras and camera not in cameras:
            continue
        clip_path = work_directory / f"{camera}.mp4"
        ground_truth, masks = write_clip(background, clip_path)
        result = blurguard.render(blurguard.analyze(clip_path, settings), None, settings)
        telea_images = [
            cv2.inpaint(image, np.uint8(mask), 5, cv2.INPAINT_TELEA)
            for image, mask in zip(iter_images(clip_path), masks, strict=True)
        ]
        error = measure_error(list(iter_images(result.output)), ground_truth, masks)
        telea_error = measure_error(telea_images, ground_truth, masks)
        print(f"{camera:8} BlurGuard {error}; cv2.inpaint {telea_error}", *result.notices)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
