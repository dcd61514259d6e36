"""Image preparation for the detectors: analysis size, crops, gamma and panorama padding.

The constants here are not configurable, because every stage that reads pixels must agree on them.
"""

from functools import lru_cache

import cv2
import numpy as np

from blurguard.media.frame import MediaSource, downscale
from blurguard.utils.geometry import Array, Size, compute_fit_scale, get_image_size, scale_size

MAX_VIDEO_PIXELS = 4096 * 2160
MAX_PHOTO_PIXELS = 50_000_000
MAX_SIDE_PX = 32000  # `cv2.warpAffine` needs under 32767, also for a rotated copy
MAX_PIXEL_ASPECT = 4  # its reciprocal is the minimum
SQUARE_PIXEL_TOLERANCE = 0.05  # a pixel aspect this close to 1 is not worth a resize

MIN_MEAN_LEVEL = 70  # in a darker image, the detectors do better after gamma correction
MIN_GAMMA = 0.5
LEVEL_SAMPLING_STRIDE_PX = 16
CONTRAST_FLOOR_LEVELS = 4  # added to a standard deviation, so that division does not amplify noise

PANORAMA_ASPECT = 2
PANORAMA_ASPECT_TOLERANCE = 0.02
PANORAMA_PADDING_FRACTION = 1 / 6  # a face wider than 60 degrees of view is detected in parts
MAX_SEAM_GRADIENT_RATIO = 2.0  # relative to the gradient between neighboring columns
SEAM_NOISE_LEVELS = 2.0

# The callers run their own thread pools, and OpenCV's would compete with them for the cores.
cv2.setNumThreads(1)


def compute_analysis_size(media: MediaSource) -> Size:
    """Return the (width, height) at which `media` is analyzed: square pixels, bounded area."""
    width, height = map(float, media.size)
    aspect = min(max(media.pixel_aspect, 1 / MAX_PIXEL_ASPECT), MAX_PIXEL_ASPECT)
    if abs(aspect - 1) > SQUARE_PIXEL_TOLERANCE:
        width, height = width * max(aspect, 1), height / min(aspect, 1)
    max_pixels = MAX_VIDEO_PIXELS if media.duration_seconds else MAX_PHOTO_PIXELS
    scale = min(compute_fit_scale((width, height), max_pixels), MAX_SIDE_PX / max(width, height))
    return scale_size((width, height), scale)


def crop_square(image: Array, center: Array, span_px: float, output_px: int) -> Array:
    """Return the square of side `span_px` around `center` (x, y), resized to side `output_px`.

    Outside `image`, the border is replicated.
    """
    x, y = center.tolist()
    left, top = x - span_px / 2, y - span_px / 2
    if span_px >= 2 * output_px:  # subpixel position is negligible, and resize is faster than warp
        return crop_square_at(image, round(left), round(top), round(span_px), output_px)
    return _warp_square(image, left, top, span_px, output_px)


def crop_square_at(image: Array, left: int, top: int, span_px: int, output_px: int) -> Array:
    """Return the same as `crop_square`, for the integer corner (`left`, `top`)."""
    height, width = image.shape[:2]
    output_size = (output_px, output_px)
    if left >= 0 and top >= 0 and left + span_px <= width and top + span_px <= height:
        return downscale(image[top : top + span_px, left : left + span_px], output_size)
    supersampled_px = 2 * output_px if span_px > 2 * output_px else output_px
    return downscale(_warp_square(image, left, top, span_px, supersampled_px), output_size)


def _warp_square(image: Array, left: float, top: float, span_px: float, output_px: int) -> Array:
    scale = span_px / output_px
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    matrix = np.array([[scale, 0, left + (scale - 1) / 2], [0, scale, top + (scale - 1) / 2]])
    return cv2.warpAffine(image, matrix, (output_px, output_px), None, flags, cv2.BORDER_REPLICATE)


def rotate_image(image: Array, roll_degrees: float, output_size: Size | None = None) -> Array:
    """Return `image` rotated about its center so that a face with `roll_degrees` is upright.

    The default `output_size` contains the whole rotated image.
    """
    width, height = get_image_size(image)
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), roll_degrees, 1)
    output_size = output_size or scale_size(np.abs(matrix[:, :2]) @ (width, height), 1)
    matrix[:, 2] += np.subtract(output_size, (width, height)) / 2
    return cv2.warpAffine(image, matrix, output_size)


@lru_cache(MIN_MEAN_LEVEL)
def _build_gamma_table(mean_level: int) -> Array:
    gamma = max(np.log(MIN_MEAN_LEVEL / 255) / np.log(max(mean_level, 1) / 255), MIN_GAMMA)
    return (255 * np.linspace(0, 1, 256) ** gamma + 0.5).astype(np.uint8)


class BrightenedImage:
    """A BGR image that is gamma-corrected if it is dark, as a viewer could do to reveal a face.

    The correction is lazy: it is applied only to the crops that are read.
    """

    def __init__(self, original: Array) -> None:
        self.original = original
        self.size = get_image_size(original)
        samples = original[::LEVEL_SAMPLING_STRIDE_PX, ::LEVEL_SAMPLING_STRIDE_PX]
        mean_level = round(float(samples.mean()))
        self._gamma_table = _build_gamma_table(mean_level) if mean_level < MIN_MEAN_LEVEL else None

    def apply_gamma(self, pixels: Array) -> Array:
        """Return `pixels`, which come from `original`, with the correction applied."""
        return pixels if self._gamma_table is None else cv2.LUT(pixels, self._gamma_table)

    def crop(self, center: Array, span_px: float, output_px: int) -> Array:
        """Return a corrected `crop_square` of the image."""
        return self.apply_gamma(crop_square(self.original, center, span_px, output_px))

    def to_gray(self, size: Size) -> Array:
        """Return a corrected grayscale copy, downscaled to `size`."""
        return cv2.cvtColor(self.apply_gamma(downscale(self.original, size)), cv2.COLOR_BGR2GRAY)


def brighten_image(image: Array) -> Array:
    """Return a gamma-corrected copy of `image` if it is dark, otherwise `image` itself."""
    return BrightenedImage(image).apply_gamma(image)


def has_panorama_aspect(size: Size) -> bool:
    """Return whether `size` has the aspect ratio of an equirectangular 360-degree image."""
    return abs(size[0] / size[1] - PANORAMA_ASPECT) < PANORAMA_ASPECT_TOLERANCE


def is_panorama(image: Array) -> bool:
    """Return whether `image` is equirectangular, with left and right edges that are continuous.

    The pixels decide, because video editors drop the projection metadata.
    """
    if not has_panorama_aspect(get_image_size(image)):
        return False
    columns = image[:, [-3, -2, -1, 0, 1, 2]].astype(np.float32)
    gradients = np.abs(np.diff(columns, axis=1)).mean(axis=(0, 2))
    max_gradient = MAX_SEAM_GRADIENT_RATIO * np.delete(gradients, 2).mean() + SEAM_NOISE_LEVELS
    return bool(gradients[2] < max_gradient)


def pad_panorama(image: Array, wrap: bool) -> Array:
    """Return `image` padded on the right: with its leftmost columns if `wrap`, else with black."""
    border = cv2.BORDER_WRAP if wrap else cv2.BORDER_CONSTANT
    padding_px = int(PANORAMA_PADDING_FRACTION * image.shape[1])
    return cv2.copyMakeBorder(image, 0, 0, 0, padding_px, border)
