"""The redaction styles: blur with film grain, pixelate, solid, and stickers."""

from functools import cache, lru_cache
from pathlib import Path

import cv2
import numpy as np

from blurguard.media.frame import FramePlanes
from blurguard.media.images import read_sticker
from blurguard.rendering.config import StyleConfig
from blurguard.rendering.mask_timeline import HeadMask
from blurguard.segmentation.head_masks import Superellipse
from blurguard.segmentation.roi import PlaneRoi
from blurguard.settings import Style
from blurguard.utils.geometry import Array, as_float32, get_image_size, scale_size

MAX_BLOCKS_PER_SIDE = 64

# For white noise: the standard deviation over the median absolute second difference.
SIGMA_PER_MEDIAN_DIFFERENCE = 0.605
NOISE_TILE_SIDE_PX = 256
NOISE_SHIFT_PX_PER_PTS = (97, 61)  # moves the noise pattern from frame to frame
NOISE_MEAN_LEVEL = 128  # of the stored pattern
NOISE_SIGMA_LEVELS = 32

STICKER_SIDE_PX = 512
MIN_PYRAMID_SIDE_PX = 16
RGB_TO_YUV_BT709 = as_float32(
    [[0.2126, 0.7152, 0.0722], [-0.1146, -0.3854, 0.5], [0.5, -0.4542, -0.0458]]
)


class Grain:
    """Synthetic noise as strong as that in `frame_planes`, without which a blur looks pasted on.

    Create it after the faces are filled with their mean color, so that it reveals nothing of them.
    `pts` selects the noise pattern.
    """

    def __init__(self, frame_planes: FramePlanes, pts: int, config: StyleConfig) -> None:
        self._origin = [pts * shift % (NOISE_TILE_SIDE_PX - 1) for shift in NOISE_SHIFT_PX_PER_PTS]
        levels = zip(frame_planes.black_levels, frame_planes.white_levels, strict=True)
        self._is_chroma = [white <= black for black, white in levels]
        self._sigma = _estimate_noise_sigma(frame_planes, config)

    def apply(self, fill: list[Array]) -> list[Array]:
        """Return `fill`, one array per plane, with noise added to all but the chroma planes."""
        if not self._sigma:
            return fill
        planes = zip(fill, self._is_chroma, strict=True)
        return [plane if is_chroma else self._add_noise(plane) for plane, is_chroma in planes]

    def _add_noise(self, plane: Array) -> Array:
        (left, top), (width, height) = self._origin, get_image_size(plane)
        noise = _generate_noise(plane.dtype)[top : top + height, left : left + width]
        if noise.shape != plane.shape:
            pad_bottom, pad_right = height - noise.shape[0], width - noise.shape[1]
            noise = cv2.copyMakeBorder(noise, 0, pad_bottom, 0, pad_right, cv2.BORDER_WRAP)
        gain = self._sigma / NOISE_SIGMA_LEVELS
        return cv2.addWeighted(plane, 1, noise, gain, -NOISE_MEAN_LEVEL * gain)


def _estimate_noise_sigma(frame_planes: FramePlanes, config: StyleConfig) -> float:
    """Return the first plane's noise in sample values, or 0 if it is too weak to reproduce."""
    plane, values_per_level = frame_planes.planes[0], (frame_planes.max_value + 1) / 256
    rows = plane[:: max(len(plane) // config.grain_sample_rows, 1)].astype(np.int32)
    differences = np.abs(np.diff(rows, 2)).ravel()
    median = int(np.bincount(differences).cumsum().searchsorted(len(differences) // 2, "right"))
    sigma_levels = SIGMA_PER_MEDIAN_DIFFERENCE * median / values_per_level
    if sigma_levels <= config.min_grain_sigma_levels:
        return 0
    return values_per_level * min(sigma_levels, config.max_grain_sigma_levels)


@cache
def _generate_noise(dtype: np.dtype) -> Array:
    normal = np.random.default_rng(0).standard_normal((2 * NOISE_TILE_SIDE_PX,) * 2, np.float32)
    return np.clip(NOISE_MEAN_LEVEL + 0.5 + NOISE_SIGMA_LEVELS * normal, 0, 255).astype(dtype)


def build_fill(
    roi: PlaneRoi,
    blurred_planes: list[Array],
    style: Style,
    block_px: float,
    grain: Grain,
    config: StyleConfig,
) -> list[Array]:
    """Return the pixels to blend into `roi` for `style`, one array per plane.

    `blurred_planes` is the ROI's blur, upright and at low resolution. `block_px` is the block size
    for `pixelate`. Every other style but `solid` gets the blur, with `grain`.
    """
    if style not in ("solid", "pixelate"):
        return grain.apply(roi.resize_planes(blurred_planes))
    black = as_float32(roi.frame_planes.black_levels)
    white = as_float32(roi.frame_planes.white_levels)
    if style == "solid":
        return roi.resize_image((black + config.solid_level_fraction * (white - black))[None, None])
    # The blocks sample the blur, and are shaded by a fixed pattern that is independent of the face.
    columns, rows = (min(max(round(side / block_px), 1), MAX_BLOCKS_PER_SIDE) for side in roi.size)
    blocks = np.dstack([cv2.resize(plane, (columns, rows)) for plane in blurred_planes])
    shading = _generate_block_shading(config.pixelate_shading_fraction)[:rows, :columns, None]
    return roi.resize_image(blocks + shading * (white - black), cv2.INTER_NEAREST)


@cache
def _generate_block_shading(amplitude: float) -> Array:
    shape = MAX_BLOCKS_PER_SIDE, MAX_BLOCKS_PER_SIDE
    return as_float32(np.random.default_rng(0).uniform(-amplitude, amplitude, shape))


def draw_sticker(frame_planes: FramePlanes, mask: HeadMask, config: StyleConfig) -> None:
    """Blend the sticker of `mask` into `frame_planes`, over a head that is already blurred."""
    shape, pyramid = mask.shape, load_sticker_pyramid(mask.sticker)
    full_width, full_height = get_image_size(pyramid[0])
    scale = 2 * config.sticker_scale * max(shape.rx / full_width, shape.ry / full_height)
    level = int(np.clip(-np.log2(scale), 0, len(pyramid) - 1))
    sticker, scale = pyramid[level], scale * 2**level
    sticker_size = get_image_size(sticker)
    center, radii = np.divide(sticker_size, 2), np.multiply(sticker_size, scale / 2)
    radius = float(np.hypot(*radii)) if shape.roll_degrees else radii.max()
    bounds = Superellipse((shape.x, shape.y), (radius, radius), feather=1).bounds
    if not (roi := PlaneRoi(frame_planes, bounds)):
        return
    to_roi = cv2.getRotationMatrix2D(center.tolist(), -shape.roll_degrees, scale)
    to_roi[:, 2] += (shape.x - roi.left, shape.y - roi.top) - center
    warped = cv2.warpAffine(sticker, to_roi, roi.size)
    alpha = warped[..., 3]
    rgb = warped[..., :3] / np.maximum(alpha, 1e-6)[..., None]
    roi.blend(roi.resize_image(_convert_from_rgb(rgb, frame_planes, config)), mask.opacity * alpha)


def _convert_from_rgb(rgb: Array, frame_planes: FramePlanes, config: StyleConfig) -> Array:
    """Return (H, W, 3) `rgb`, 0 to 1, in the gray, RGB or YUV sample values of `frame_planes`."""
    black, white = as_float32(frame_planes.black_levels), as_float32(frame_planes.white_levels)
    if len(black) == 1:
        return black + np.atleast_3d(cv2.transform(rgb, RGB_TO_YUV_BT709[:1])) * (white - black)
    if (white > black).all():
        return black + rgb * (white - black)
    white_fraction = config.sticker_hdr_white_fraction if frame_planes.max_value > 255 else 1
    luma_range = (white[0] - black[0]) * white_fraction
    return black + cv2.transform(rgb, RGB_TO_YUV_BT709) * luma_range


def load_sticker_pyramid(path: str | None) -> list[Array]:
    """Return the image at `path`, or the built-in sticker for None, at successively halved sizes.

    Each level is (H, W, 4) premultiplied RGBA, from 0 to 1. It is cached until the file changes.
    """
    mtime_ns = Path(path).stat().st_mtime_ns if path and Path(path).is_file() else 0
    return _build_pyramid(path, mtime_ns)


@lru_cache(16)
def _build_pyramid(path: str | None, mtime_ns: int) -> list[Array]:
    """`mtime_ns` serves only as part of the cache key."""
    rgba = as_float32(read_sticker(Path(path), STICKER_SIDE_PX) if path else _draw_smiley()) / 255
    rgba[..., :3] *= rgba[..., 3:]
    pyramid = [rgba]
    while min(pyramid[-1].shape[:2]) >= MIN_PYRAMID_SIDE_PX:
        half_size = scale_size(get_image_size(pyramid[-1]), 0.5)
        pyramid.append(cv2.resize(pyramid[-1], half_size, interpolation=cv2.INTER_AREA))
    return pyramid


def _draw_smiley() -> Array:
    """Return the built-in sticker as uint8 RGBA."""
    skin_color = (255, 205, 60, 255)
    border_color = (235, 160, 30, 255)
    line_color = (70, 45, 25, 255)
    cheek_color = (255, 160, 90, 255)
    full_arc, mouth_arc = (0, 360), (20, 160)
    image = np.zeros((STICKER_SIDE_PX, STICKER_SIDE_PX, 4), np.uint8)
    image[..., :3] = border_color[:3]
    px_per_percent = STICKER_SIDE_PX / 100
    # Lengths are percentages of the image's side. A thickness of 0 fills the ellipse.
    for center, radii, arc, color, thickness in (
        ((50, 50), (49, 49), full_arc, border_color, 0),
        ((50, 49), (46, 46), full_arc, skin_color, 0),
        ((22, 58), (8, 5), full_arc, cheek_color, 0),
        ((78, 58), (8, 5), full_arc, cheek_color, 0),
        ((35, 41), (5, 8), full_arc, line_color, 0),
        ((65, 41), (5, 8), full_arc, line_color, 0),
        ((50, 56), (21, 19), mouth_arc, line_color, 4),
    ):
        center_px, radii_px = (
            np.round(np.multiply(pair, px_per_percent)).astype(int).tolist()
            for pair in (center, radii)
        )
        thickness_px = round(thickness * px_per_percent) or cv2.FILLED
        cv2.ellipse(image, center_px, radii_px, 0, *arc, color, thickness_px, cv2.LINE_AA)
    return image
