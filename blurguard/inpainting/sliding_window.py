"""The reference frames around the current time, and the homographies that align them.

This window is all that inpainting holds in memory.
"""

from collections import deque
from collections.abc import Generator, Iterable
from copy import copy
from typing import NamedTuple

import numpy as np

from blurguard.inpainting.alignment import IDENTITY, is_plausible_homography
from blurguard.inpainting.reference_frames import ReferenceFrame
from blurguard.utils.geometry import Array, Size, get_image_size
from blurguard.utils.threads import prefetch

MAX_CENTER_SHIFT_HALF_SIDES = 1.6  # in half widths and half heights of the image

RADIUS_SECONDS = 5.0
LARGE_FRAME_AREA_PX = 3_000_000  # from this size, the radius is halved to bound memory
DENSE_RADIUS_SECONDS = 1.0  # beyond this, every SPARSE_STRIDE-th reference frame suffices
SPARSE_STRIDE = 3
PERSISTENCE_OFFSETS_SECONDS = (-1.6, -0.8, 0.8, 1.6)
PREFETCH_FRAMES = 2


class AlignedReference(NamedTuple):
    reference: ReferenceFrame
    matrix: Array  # the homography from the anchor frame to `reference`


def find_aligned_references(
    candidates: Iterable[ReferenceFrame], anchor: ReferenceFrame
) -> list[AlignedReference]:
    """Return the `candidates` in the shot of `anchor` that overlap it, nearest in time first."""
    references = [reference for reference in candidates if reference.shot == anchor.shot]
    start = references.index(anchor)
    aligned = [AlignedReference(anchor, IDENTITY)]
    for direction in (-1, 1):
        matrix = IDENTITY
        for index in range(start + direction, len(references) if direction > 0 else -1, direction):
            if direction > 0:
                matrix = np.linalg.inv(references[index].to_previous) @ matrix
            else:
                matrix = references[index + 1].to_previous @ matrix
            if not is_plausible_homography(matrix, anchor.gray.shape) or _is_out_of_view(
                matrix, anchor
            ):
                break
            aligned.append(AlignedReference(references[index], matrix))
    return sorted(aligned, key=lambda entry: abs(entry.reference.seconds - anchor.seconds))


def _is_out_of_view(matrix: Array, anchor: ReferenceFrame) -> bool:
    center = np.divide(get_image_size(anchor.gray), 2)
    x, y, depth = matrix @ (*center, 1)
    return bool(
        (np.abs((x / depth, y / depth) - center) > MAX_CENTER_SHIFT_HALF_SIDES * center).any()
    )


class SlidingWindow:
    def __init__(
        self,
        references: Generator[ReferenceFrame, None, None],
        size: Size,
        radius_factor: float = 1,
    ) -> None:
        """`radius_factor` multiplies `RADIUS_SECONDS`, and `size` is the source's frame size."""
        self._pending = prefetch(references, PREFETCH_FRAMES)
        self._radius_seconds = (
            RADIUS_SECONDS * radius_factor / (1 if size[0] * size[1] < LARGE_FRAME_AREA_PX else 2)
        )
        self.references: deque[ReferenceFrame] = deque()

    def close(self) -> None:
        self._pending.close()

    def move_to(self, seconds: float) -> None:
        while True:
            while (
                len(self.references) > 1
                and self.references[1].seconds < seconds - self._radius_seconds
            ):
                self.references.popleft()
            if self.references and self.references[-1].seconds > seconds + self._radius_seconds:
                return
            if (reference := next(self._pending, None)) is None:
                return
            self.references.append(reference)

    def copy_snapshot(self) -> "SlidingWindow":
        """Return a copy that is unaffected when this window moves."""
        snapshot = copy(self)
        snapshot.references = self.references.copy()
        return snapshot

    def get_bracketing_frames(self, pts: int) -> list[ReferenceFrame]:
        """Return the reference frames just before and after `pts`, or the one exactly at it."""
        later = next(
            (index for index, reference in enumerate(self.references) if reference.pts >= pts),
            len(self.references) - 1,
        )
        exact = self.references[later].pts <= pts or later == 0
        return (
            [self.references[later]]
            if exact
            else [self.references[later - 1], self.references[later]]
        )

    def find_aligned_references(
        self, anchor: ReferenceFrame, include_all: bool = False
    ) -> list[AlignedReference]:
        return [
            entry
            for entry in find_aligned_references(self.references, anchor)
            if include_all
            or abs(entry.reference.seconds - anchor.seconds) < DENSE_RADIUS_SECONDS
            or entry.reference.index % SPARSE_STRIDE == 0
        ]

    def build_persistent_mask(self, shot: int, person: int, seconds: float, face: Array) -> Array:
        """Return a mask of what is next to `person` both before and after `seconds`.

        It is aligned to the box `face`, and excludes passers-by, who move on.
        """
        candidates = [
            entry for entry in self.references if entry.shot == shot and person in entry.bodies
        ]
        persistent_mask = np.full_like(self.references[0].gray, 255 if candidates else 0)
        for offset in PERSISTENCE_OFFSETS_SECONDS if candidates else ():
            nearest = min(candidates, key=lambda entry: abs(entry.seconds - seconds - offset))
            offset_mask = np.zeros_like(persistent_mask)
            nearest.bodies[person].translate_to(face).draw(offset_mask, all_people=True)
            persistent_mask &= offset_mask
        return persistent_mask
