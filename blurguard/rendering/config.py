"""Tunable parameters of rendering. A length in "feathers" is a multiple of a shape's feather."""

from dataclasses import dataclass
from typing import NamedTuple

from blurguard.segmentation.head_masks import DEFAULT_HEAD_MASK_CONFIG, HeadMaskConfig
from blurguard.segmentation.mask_propagation import DEFAULT_PROPAGATION_CONFIG, PropagationConfig
from blurguard.utils.geometry import Box


@dataclass(frozen=True)
class StyleConfig:
    """The appearance of the redaction styles."""

    blur_cell_feathers: float = 0.72  # the cell size of the grid on which a head is blurred
    blur_sigma_fraction: float = 0.195  # of the shape's smaller radius
    blur_kernel_radius_sigmas: float = 2.2
    max_linear_cell_px: float = 5  # linear upscaling of larger cells would show the grid
    mask_dilation_feathers: float = 0.2
    alpha_gain: float = 1.25  # makes the inner quarter of the feather opaque too
    solid_level_fraction: float = 0.16  # of the range from black to white
    pixelate_blocks_per_radius: float = 3
    pixelate_shading_fraction: float = 0.04  # of the range from black to white, in each direction
    sticker_scale: float = 1.08  # times the head's opaque area
    # Of the range of high-bit-depth video: about reference white in HLG, and tolerable in PQ.
    sticker_hdr_white_fraction: float = 0.72
    grain_sample_rows: int = 12
    min_grain_sigma_levels: float = 1.0  # 8-bit; weaker grain would not survive encoding
    max_grain_sigma_levels: float = 5.0
    body_blur_cell_face_sizes: float = 0.55
    body_blur_sigma_cells: float = 1.25
    body_block_face_sizes: float = 0.7  # for `pixelate`
    body_feather_face_sizes: float = 0.15
    body_background_weight: float = 2  # of pixels outside the body in its blur, against 255 inside


class CorePart(NamedTuple):
    """A superellipse that is positioned relative to a subject's face box."""

    offset_y_face_heights: float  # downward from the face's center
    radius_x_face_widths: float
    radius_y_face_heights: float
    exponent: float


@dataclass(frozen=True)
class OcclusionConfig:
    """The rules that decide whether a mask is in front of a subject or behind."""

    propagation: PropagationConfig = DEFAULT_PROPAGATION_CONFIG
    # A mask that overlaps this box, relative to the face's center, triggers occlusion handling.
    body_box_face_sizes: Box = (-2.2, -1.2, 2.2, 8)
    paint_margin_feathers: float = 0.5  # beyond a shape's bounds, that compositing may modify
    min_segmented_face_px: float = 18  # smaller subjects get a head ellipse, not a person mask
    max_segmented_subjects: int = 5  # per frame, largest first
    subject_face_scale: float = 0.87  # times the face box
    subject_head_scale: float = 1.25  # times the face box
    # Times the box of a detected hidden face: no person mask may uncover this area.
    detected_face_scale: float = 0.95
    # The crown, neck and torso, where a person mask cannot be a neighbor's face.
    core_parts: tuple[CorePart, ...] = (
        CorePart(-0.35, 0.55, 0.42, 2),
        CorePart(0.6, 0.4, 0.5, 4),
        CorePart(3.8, 1.5, 3, 6),
    )
    core_feather_face_widths: float = 0.1
    cells_per_face_size: float = 24  # the resolution of the restored area's alpha
    matte_contrast_gain: float = 2.0  # sharpens a person mask's edge, which propagation softens
    # A hidden face overlaps part of a subject where the product of their alphas exceeds this.
    min_overlap_alpha: float = 0.25
    min_detection_score: float = 0.3
    # If the subject's face is not detected, a hidden face this large may be in front of it.
    min_foreground_size_ratio: float = 0.85
    detection_cache_seconds: float = 0.25


@dataclass(frozen=True)
class RendererConfig:
    """All parameters of `PlanRenderer`, except those of inpainting."""

    head_mask: HeadMaskConfig = DEFAULT_HEAD_MASK_CONFIG
    occlusion: OcclusionConfig = OcclusionConfig()
    style: StyleConfig = StyleConfig()
    fade_seconds: float = 0.12  # a mask fades in before its track, and out after it
    min_roll_degrees: float = 12  # up to this roll, a mask stays upright
    max_tiles_per_atlas: int = 24  # more would not fit in the CPU cache
    prefetch_frames: int = 3  # the queue depth between threads


DEFAULT_RENDERER_CONFIG = RendererConfig()
