"""Generate launch-pad.mp4: a subject in front of the camera, and passers-by behind her.

    python samples/make_sample.py

The three photos are in the public domain and come with Python packages: Eileen Collins (NASA)
and a launch pad (SpaceX) from scikit-image, and Grace Hopper (US Navy) from matplotlib.
Images are float RGB in [0, 1]; a sprite has an alpha channel too.
"""

from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np
import skimage.data
from matplotlib.cbook import get_sample_data
from mediapipe.python.solutions.selfie_segmentation import SelfieSegmentation
from PIL import Image

WIDTH_PX = 960
HEIGHT_PX = 540
FRAMES_PER_SECOND = 30
DURATION_SECONDS = 5
AUDIO_SAMPLES_PER_SECOND = 48000
MARGIN_PX = 40  # of background outside the frame, for camera motion
WALL_TOP_PX = 425
# Scale, initial x, speed in pixels per second, and coat color (None keeps it navy).
PEDESTRIANS = [
    (0.17, 900, -112, (52, 120, 96)),
    (0.21, 545, 92, (150, 52, 62)),
    (0.27, -70, 190, None),
]


def extract_sprite(photo: np.ndarray) -> np.ndarray:
    """Return the person in the 8-bit RGB `photo` as a sprite."""
    with SelfieSegmentation(0) as segmenter:
        confidence = segmenter.process(photo).segmentation_mask
    alpha = cv2.GaussianBlur(cv2.erode(np.float32(confidence > 0.85), np.ones((5, 5))), (0, 0), 1.2)
    return np.dstack([np.float32(photo) / 255, alpha])


def load_passerby_sprite() -> np.ndarray:
    return extract_sprite(np.array(Image.open(get_sample_data("grace_hopper.jpg"))))


def apply_coat_color(sprite: np.ndarray, color: tuple[int, int, int] | None) -> np.ndarray:
    """Return the passer-by `sprite` with its dark coat tinted to the 8-bit RGB `color`."""
    if color is None:
        return sprite
    brightness = cv2.GaussianBlur(sprite[..., :3].max(axis=2), (0, 0), 1.5)
    coat_mask = np.clip((0.25 - brightness) * 10, 0, 1)[..., None]
    coat_mask[150:300] = 0  # the eyes and glasses are dark too
    tinted = np.float32(color) / 255 * (0.55 + 3 * brightness[..., None])
    return np.dstack([sprite[..., :3] * (1 - coat_mask) + tinted * coat_mask, sprite[..., 3]])


def scale_sprite(sprite: np.ndarray, scale: float) -> np.ndarray:
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return cv2.resize(np.float32(sprite), None, fx=scale, fy=scale, interpolation=interpolation)


def composite_sprite(
    image: np.ndarray, sprite: np.ndarray, x: float, y: float, roll_degrees: float = 0
) -> None:
    """Blend `sprite` into `image` in place, rotated about its bottom center at (`x`, `y`)."""
    anchor = (sprite.shape[1] / 2, sprite.shape[0])
    transform = cv2.getRotationMatrix2D(anchor, roll_degrees, 1)
    transform[:, 2] += (x - anchor[0], y - anchor[1])
    layer = cv2.warpAffine(sprite, transform, image.shape[1::-1])
    image += (layer[..., :3] - image) * layer[..., 3:]


def draw_background() -> np.ndarray:
    width, height = WIDTH_PX + 2 * MARGIN_PX, HEIGHT_PX + 2 * MARGIN_PX
    photo_size = width, WALL_TOP_PX + MARGIN_PX + 40
    photo = cv2.resize(skimage.data.rocket()[70:], photo_size, interpolation=cv2.INTER_CUBIC)
    background = np.zeros((height, width, 3), np.float32)
    background[: len(photo)] = cv2.GaussianBlur((photo / 255) ** 0.62, (0, 0), 1.1)
    return background


def draw_wall() -> np.ndarray:
    height, width = HEIGHT_PX + MARGIN_PX - WALL_TOP_PX, WIDTH_PX + 2 * MARGIN_PX
    rng = np.random.default_rng(1)
    shade = np.linspace(0.95, 0.55, height)[:, None] + np.zeros(width)
    shade += cv2.GaussianBlur(rng.normal(0, 0.12, shade.shape), (0, 0), 1.5)
    for row, top in enumerate(range(18, height, 36)):
        for left in range(-55 * (row % 2), width, 110):
            shade[top : top + 36, max(left, 0) : left + 110] *= rng.uniform(0.9, 1.05)
            shade[top : top + 36, max(left, 0) : max(left + 2, 0)] *= 0.7
        shade[top : top + 2] *= 0.7
    shade[:14] *= 1.25  # the lit top edge
    shade[14:22] *= 0.6
    return cv2.GaussianBlur(np.float32(shade[..., None] * (0.56, 0.53, 0.54)), (0, 0), 0.8)


def generate_frames() -> Iterator[np.ndarray]:
    """Yield the video's frames as 8-bit RGB images."""
    background, wall = draw_background(), draw_wall()
    subject = scale_sprite(extract_sprite(skimage.data.astronaut())[:415], 1.22)
    passerby = load_passerby_sprite()
    pedestrians = [
        (scale_sprite(apply_coat_color(passerby, color), scale), start_x, speed)
        for scale, start_x, speed, color in PEDESTRIANS
    ]
    for seconds in np.arange(FRAMES_PER_SECOND * DURATION_SECONDS) / FRAMES_PER_SECOND:
        image = background.copy()
        for index, (sprite, start_x, speed) in enumerate(pedestrians):
            gait = np.sin(5.5 * seconds + 2 * index)
            x = MARGIN_PX + start_x + speed * seconds
            y = WALL_TOP_PX + MARGIN_PX + 8 - 4 * abs(gait)
            composite_sprite(image, sprite, x, y, 1.2 * gait)
        image[-len(wall) :] = wall
        subject_position = MARGIN_PX + 400 + 5 * np.sin(seconds), HEIGHT_PX + MARGIN_PX + 18
        composite_sprite(image, subject, *subject_position, np.sin(1.3 * seconds))
        camera_x = MARGIN_PX + 16 * np.sin(0.8 * seconds)
        camera_y = MARGIN_PX + 4 * np.sin(1.7 * seconds)
        transform = np.array([[1, 0, -camera_x], [0, 1, -camera_y]])
        frame = cv2.warpAffine(image, transform, (WIDTH_PX, HEIGHT_PX))
        yield np.uint8(np.clip(frame, 0, 1) * 255 + 0.5)


def generate_wind_noise() -> np.ndarray:
    """Return (1, samples) of low-pass filtered noise."""
    noise = np.random.default_rng(2).normal(0, 1, AUDIO_SAMPLES_PER_SECOND * DURATION_SECONDS)
    return np.float32(np.convolve(noise, np.hanning(120), "same") / 300)[None]


def main() -> None:
    with av.open(str(Path(__file__).with_name("launch-pad.mp4")), "w") as output:
        video = output.add_stream("libx264", FRAMES_PER_SECOND, {"crf": "21", "preset": "slow"})
        video.width, video.height = WIDTH_PX, HEIGHT_PX
        video.colorspace = video.color_primaries = video.color_trc = 1  # BT.709
        audio = output.add_stream("aac", AUDIO_SAMPLES_PER_SECOND, layout="mono", bit_rate=48000)
        for image in generate_frames():
            frame = av.VideoFrame.from_ndarray(image, "rgb24").reformat(
                format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            output.mux(video.encode(frame))
        audio_frame = av.AudioFrame.from_ndarray(generate_wind_noise(), "fltp", "mono")
        audio_frame.sample_rate, audio_frame.pts = AUDIO_SAMPLES_PER_SECOND, 0
        output.mux([*video.encode(), *audio.encode(audio_frame), *audio.encode()])


if __name__ == "__main__":
    main()
