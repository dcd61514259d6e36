"""Extends person masks to bags, shoes and shadows, by differencing against other frames."""

from collections import deque
from collections.abc import Generator, Iterator, Set
from dataclasses import replace

import cv2
import numpy as np

from blurguard.inpainting.alignment import warp
from blurguard.inpainting.reference_frames import ReferenceFrame
from blurguard.inpainting.shadows import detect_shadows
from blurguard.inpainting.sliding_window import AlignedReference, find_aligned_references
from blurguard.segmentation.person_masks import dilate_mask, select_components
from blurguard.utils.geometry import Array, compute_box_sizes, get_image_size

WINDOW_SECONDS = 2.0  # in each direction, from which the background is sampled
MIN_OFFSET_SECONDS = 0.4  # in a nearer frame, attached objects have hardly moved
MAX_VIEW_COUNT = 7
MIN_VIEW_COUNT = 2
SEARCH_RADIUS_FACE_SIZES = 2.5  # around the person mask
MIN_DIFFERENCE_LEVELS = 11
NOISE_FACTOR = 4  # times the median difference from the background, added to that threshold
MAX_NOISE_LEVELS = 7  # above this median difference, no object can be distinguished
MARGIN_FACE_SIZES = 0.15
MAX_BORDER_CONTACT_FACE_SIZES = 1.0  # along the border of the search area
MAX_AREA_RATIO = 1.6  # to the person mask; a larger extension is another person, not a bag
DENOISE_KERNEL = np.ones((3, 3), np.uint8)


def add_attached_objects(
    references: Generator[ReferenceFrame, None, None], person_ids: Set[int]
) -> Generator[ReferenceFrame, None, None]:
    """Yield `references`, with the masks of `person_ids` extended and their shadows added."""
    past: deque[ReferenceFrame] = deque()
    pending: deque[ReferenceFrame] = deque()

    def release(until: float) -> Iterator[ReferenceFrame]:
        while pending and pending[0].seconds < until:
            anchor = pending[0]
            while past and past[0].seconds < anchor.seconds - WINDOW_SECONDS:
                past.popleft()
            present = sorted(person_ids & anchor.bodies.keys())
            views = _select_views(anchor, [*past, *pending]) if present else []
            for person in present:
                _extend_mask(anchor, person, views)
            anchor.shadows = detect_shadows(anchor, present, views) if present else {}
            past.append(pending.popleft())
            yield anchor

    try:
        for reference in references:
            pending.append(reference)
            yield from release(reference.seconds - WINDOW_SECONDS)
        yield from release(np.inf)
    finally:
        references.close()


def _select_views(
    anchor: ReferenceFrame, candidates: list[ReferenceFrame]
) -> list[AlignedReference]:
    views = [
        view
        for view in find_aligned_references(candidates, anchor)
        if abs(view.reference.seconds - anchor.seconds) > MIN_OFFSET_SECONDS
    ]
    return views[:: max(-(-len(views) // MAX_VIEW_COUNT), 1)]


def _extend_mask(anchor: ReferenceFrame, person: int, views: list[AlignedReference]) -> None:
    body, size = anchor.bodies[person], get_image_size(anchor.gray)
    face_size, body_mask = float(compute_box_sizes(body.face_box)), body.to_frame_mask(size)
    search_mask = dilate_mask(body_mask, SEARCH_RADIUS_FACE_SIZES * face_size)
    x, y, width, height = cv2.boundingRect(search_mask)
    area = np.s_[y : y + height, x : x + width]
    if not width or (change := _compute_difference(anchor, views, (x, y, width, height))) is None:
        return
    others = anchor.build_others_mask(person)
    body_crop, candidate_mask = (
        body_mask[area],
        search_mask[area] & ~body_mask[area] & ~others[area],
    )
    known = (candidate_mask > 0) & np.isfinite(change)
    if not known.any() or (noise := np.median(change[known])) > MAX_NOISE_LEVELS:
        return
    foreground = 255 * (known & (change > MIN_DIFFERENCE_LEVELS + NOISE_FACTOR * noise)).astype(
        np.uint8
    )
    foreground = cv2.morphologyEx(
        cv2.morphologyEx(foreground, cv2.MORPH_OPEN, DENOISE_KERNEL),
        cv2.MORPH_CLOSE,
        DENOISE_KERNEL,
    )
    joined = select_components(
        dilate_mask(foreground, MARGIN_FACE_SIZES * face_size + 1) | body_crop, body_crop
    )
    mask = joined & search_mask[area] & ~others[area] | body_crop
    # Foreground that crosses the border is an undetected neighbor or a long shadow.
    border = (
        search_mask[area] & ~cv2.erode(search_mask, None, borderType=cv2.BORDER_REPLICATE)[area]
    )
    crosses_border = (
        cv2.countNonZero(border & foreground & mask) > MAX_BORDER_CONTACT_FACE_SIZES * face_size
    )
    if crosses_border or cv2.countNonZero(mask) > MAX_AREA_RATIO * cv2.countNonZero(body_crop) > 0:
        anchor.truncated_ids.add(person)
    anchor.excluded_masks.append(body)  # its `all_people_mask` may exceed the new area
    anchor.bodies[person] = replace(body, origin=(x, y), mask=mask, all_people_mask=mask)


def _compute_difference(
    anchor: ReferenceFrame, views: list[AlignedReference], area: tuple[int, int, int, int]
) -> Array | None:
    """Return each pixel's typical difference from `views`, or NaN where too few show it."""
    x, y, width, height = area
    if len(views) < MIN_VIEW_COUNT:
        return None
    from_area = np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])
    anchor_crop, changes = anchor.image[y : y + height, x : x + width], []
    for reference, matrix in views:
        view_crop = warp(reference.image, matrix @ from_area, (width, height))
        visible_mask = warp(
            reference.initial_background, matrix @ from_area, (width, height), mask=True
        )
        blue, green, red = cv2.split(cv2.blur(cv2.absdiff(anchor_crop, view_crop), (3, 3)))
        changes.append(np.minimum(cv2.max(cv2.max(blue, green), red), 254) | ~visible_mask)
    return _compute_lower_median(changes)


def _compute_lower_median(changes: list[Array]) -> Array:
    """Ignore values of 255. The lower median, because some views contain the objects too."""
    ranked: list[Array] = []
    for change in changes:  # an insertion sort of whole images, far faster than np.sort
        for rank, other in enumerate(ranked):
            ranked[rank], change = cv2.min(other, change), cv2.max(other, change)
        ranked.append(change)
    median = ranked[0].copy()
    for rank in range(2, len(ranked), 2):
        cv2.copyTo(ranked[rank // 2], cv2.compare(ranked[rank], 255, cv2.CMP_LT), median)
    return np.where(ranked[MIN_VIEW_COUNT - 1] < 255, median, np.float32(np.nan))
