"""Compositing of head masks and body masks into a frame's planes, in place.

Each face is first filled with its mean color, so that no later step can reveal more of it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import cv2
import numpy as np

from blurguard.media.frame import FramePlanes
from blurguard.rendering.config import DEFAULT_RENDERER_CONFIG, RendererConfig, StyleConfig
from blurguard.rendering.mask_timeline import FrameMasks, HeadMask
from blurguard.rendering.styles import Grain, build_fill, draw_sticker
from blurguard.rendering.tile_atlas import Tile, TileAtlas, build_tile
from blurguard.segmentation.head_masks import Superellipse, build_face_ellipse
from blurguard.segmentation.person_masks import dilate_mask
from blurguard.segmentation.roi import PlaneRoi, crop_planes, to_storage_order
from blurguard.settings import Style
from blurguard.utils.geometry import (
    Array,
    Box,
    Size,
    as_float32,
    compute_box_scale,
    compute_box_sizes,
    get_image_size,
)

if TYPE_CHECKING:  # importing inpainting loads scipy, which would slow every start-up
    from blurguard.inpainting.target_frame import TargetFrame


def composite_heads(
    frame_planes: FramePlanes,
    masks: list[HeadMask],
    pts: int = 0,
    config: RendererConfig = DEFAULT_RENDERER_CONFIG,
) -> None:
    """Draw `masks` into `frame_planes`, larger (nearer) heads on top. `pts` moves the grain."""
    if not masks:
        return
    masks = sorted(masks, key=lambda mask: (mask.opacity < 1, mask.shape.ry))
    tiles = [tile for mask in masks if (tile := build_tile(frame_planes, mask, config.style))]
    _fill_with_mean_color(frame_planes, (mask.face_box for mask in masks if mask.opacity == 1))
    grain = Grain(frame_planes, pts, config.style)

    # A fading mask is translucent, so its face is filled only while the atlases sample the frame.
    fading_boxes = [mask.face_box for mask in masks if mask.opacity < 1]
    saved_views = [(view, view.copy()) for view in _crop_boxes(frame_planes, fading_boxes)]
    _fill_with_mean_color(frame_planes, fading_boxes)
    groups = _group_tiles(tiles, config.max_tiles_per_atlas)
    atlases = [TileAtlas(frame_planes, group, config) for group in groups]
    for view, pixels in saved_views:
        view[:] = pixels

    for atlas, group in zip(atlases, groups, strict=True):
        for index, (mask, shape, roi, *_) in enumerate(group):
            block_px = min(shape.rx, shape.ry) / config.style.pixelate_blocks_per_radius
            blurred_planes = atlas.extract_blurred_planes(index)
            fill = build_fill(roi, blurred_planes, mask.style, block_px, grain, config.style)
            roi.blend_quantized(fill, atlas.compute_weight(index))
            if mask.style == "sticker":
                draw_sticker(frame_planes, mask, config.style)


def _group_tiles(tiles: list[Tile], max_group_size: int) -> list[list[Tile]]:
    """Split `tiles` into consecutive groups, one per atlas. A drawn region has its own."""
    groups: list[list[Tile]] = []
    for tile in tiles:
        group = groups[-1] if groups else []
        has_capacity = 0 < len(group) < max_group_size
        if has_capacity and not (tile.shape.is_rectangle or group[0].shape.is_rectangle):
            group.append(tile)
        else:
            groups.append([tile])
    return groups


def composite_bodies(
    target: "TargetFrame", styles: Mapping[int, Style], subject_ids: set[int], config: StyleConfig
) -> None:
    """Cover whole bodies in the frame of `target`, behind the people in `subject_ids`.

    `styles` maps the id of each person to cover to a style. The person masks are inpainting's.
    """
    frame_planes = target.frame.get_writable_planes()
    to_frame = compute_box_scale(get_image_size(target.image), frame_planes.size)
    body_masks = {person_id: target.build_body_mask({person_id}) for person_id in styles}
    union_mask = np.maximum.reduce(list(body_masks.values()))
    adjacent_ids = target.find_adjacent_people(subject_ids, union_mask)
    subject_mask = target.build_subject_mask(adjacent_ids, set(styles))

    # The blur samples a copy with mean-filled faces, so it reveals no more than a head mask does.
    redacted_planes = replace(frame_planes, planes=[plane.copy() for plane in frame_planes.planes])
    hidden_boxes = (
        tuple(target.get_face_box(person_id) * to_frame)
        for person_id in target.person_ids - subject_ids
    )
    _fill_with_mean_color(redacted_planes, hidden_boxes)
    grain = Grain(redacted_planes, target.frame.pts, config)

    face_sizes = {
        person_id: float(compute_box_sizes(target.get_face_box(person_id))) for person_id in styles
    }
    for person_id, face_size in sorted(face_sizes.items(), key=lambda item: item[1]):
        feather_px = round(config.body_feather_face_sizes * face_size) + 1
        soft_mask = _feather_mask(body_masks[person_id], feather_px)
        x, y, width, height = cv2.boundingRect(soft_mask)
        bounds = tuple(np.array([x, y, x + width, y + height]) * to_frame)
        if not (roi := PlaneRoi(frame_planes, bounds)):
            continue
        xs, ys = roi.compute_cell_centers((width, height))
        maps = np.meshgrid(as_float32(xs / to_frame[0] - 0.5), as_float32(ys / to_frame[1] - 0.5))
        visible_mask = soft_mask & ~subject_mask
        alpha = cv2.remap(visible_mask, *maps, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        face_size_px = face_size * to_frame[0]
        blurred_planes = _blur_body(PlaneRoi(redacted_planes, bounds), alpha, face_size_px, config)
        block_px = config.body_block_face_sizes * face_size_px
        fill = build_fill(roi, blurred_planes, styles[person_id], block_px, grain, config)
        roi.blend(fill, alpha / as_float32(255))


def _feather_mask(mask: Array, feather_px: int) -> Array:
    return cv2.blur(dilate_mask(mask, feather_px), (2 * feather_px + 1,) * 2) | mask


def _blur_body(
    roi: PlaneRoi, alpha: Array, face_size_px: float, config: StyleConfig
) -> list[Array]:
    """Return the blur of `roi`, weighted by uint8 `alpha` so that no subject's colors bleed in."""
    grid_size = roi.compute_grid_size(config.body_blur_cell_face_sizes * face_size_px)
    weight = cv2.resize(as_float32(alpha), grid_size, interpolation=cv2.INTER_AREA)
    weight = weight + config.body_background_weight
    weighted_colors = roi.downscale_planes(grid_size) * weight[..., None]
    color_sum = cv2.GaussianBlur(weighted_colors, (0, 0), config.body_blur_sigma_cells)
    weight_sum = cv2.GaussianBlur(weight, (0, 0), config.body_blur_sigma_cells)
    blurred = cv2.pyrUp(cv2.pyrUp(np.atleast_3d(color_sum) / weight_sum[..., None]))
    return list(cv2.split((blurred + 0.5).astype(roi.upright_views[0].dtype)))


def composite_matte(frame_masks: FrameMasks, frame_size: Size, config: RendererConfig) -> Array:
    """Return the (H, W) uint8 opacity of `frame_masks` in a frame of `frame_size`.

    Without the frame's pixels there are no person masks, so of a subject only the face is left out.
    """
    matte = np.zeros(frame_size[::-1], np.uint8)
    planes = FramePlanes([matte], (0,), (255,), 255)
    for mask in frame_masks.masks:
        _draw_shape(planes, mask.shape, 255, mask.opacity)
    subject_scale = config.occlusion.subject_face_scale
    for subject in frame_masks.subjects:
        _draw_shape(planes, build_face_ellipse(subject.box, subject_scale, config.head_mask), 0)
    for mask in frame_masks.masks:  # hidden faces and drawn regions are in front of subjects
        shape = mask.shape
        if not shape.is_rectangle:
            shape = build_face_ellipse(mask.face_box, config=config.head_mask)
        _draw_shape(planes, shape, 255, mask.opacity)
    for box in frame_masks.clear_boxes:
        crop_planes(planes, box)[0][:] = 0
    return matte


def _draw_shape(planes: FramePlanes, shape: Superellipse, value: int, opacity: float = 1) -> None:
    if roi := PlaneRoi(planes, shape.bounds):
        alpha = opacity * shape.compute_alpha(*roi.compute_cell_centers(roi.size))
        roi.blend([np.full_like(roi.upright_views[0], value)], alpha)


def _fill_with_mean_color(frame_planes: FramePlanes, boxes: Iterable[Box]) -> None:
    """Compute all means before filling any of `boxes`, since they may overlap."""
    views = _crop_boxes(frame_planes, boxes)
    means = [round(cv2.mean(view)[0]) for view in views]
    for view, mean in zip(views, means, strict=True):
        view.fill(mean)


def _crop_boxes(frame_planes: FramePlanes, boxes: Iterable[Box]) -> list[Array]:
    """Return the non-empty views of `boxes` in every plane, in storage order."""
    views = (view for box in boxes for view in crop_planes(frame_planes, box))
    return [to_storage_order(view, view) for view in views if view.size]
