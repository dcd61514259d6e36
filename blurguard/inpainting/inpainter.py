"""The entry point of inpainting. Frames may come in any order, but time order is fastest."""

from collections.abc import Callable, Iterator, Set
from functools import cached_property, partial
from typing import NamedTuple

import cv2
import numpy as np

from blurguard.detection.detector import FaceDetector
from blurguard.inpainting.background_model import (
    BackgroundLayer,
    BackgroundModel,
    blend_background_layers,
    blur_background,
    build_background_model,
    find_static_shots,
    open_background_window,
)
from blurguard.inpainting.feasibility import ReferenceFrameCache, ShotPerson, find_removable
from blurguard.inpainting.sliding_window import SlidingWindow
from blurguard.inpainting.target_frame import TargetFrame
from blurguard.media.frame import Frame, MediaSource
from blurguard.plan.plan import Plan
from blurguard.plan.timeline import Timeline
from blurguard.progress import FractionCallback
from blurguard.utils.geometry import as_float32, get_image_size
from blurguard.utils.text import format_truncated_list

MAX_LISTED_PEOPLE = 12
MODEL_INTERVAL_SECONDS = 2.0  # between background models, which are cross-faded
SUBJECT_FEATHER_KERNEL_PX = (3, 3)  # at the work size


class InpaintRequest(NamedTuple):
    """What an `Inpainter` is asked to do."""

    remove_ids: set[int]
    body_cover_ids: Set[int]  # people who need a person mask, for the caller to cover
    only_subjects: bool  # replace everything but the subjects


class InpaintTask(NamedTuple):
    """The work on one frame, which any thread may run."""

    target: TargetFrame
    run: Callable[[], set[int]]  # inpaints the frame, and returns the ids of the removed people


class Inpainter:
    """Carries out `request` on frames of `media`. The constructor runs the feasibility pass."""

    def __init__(
        self,
        media: MediaSource,
        plan: Plan,
        request: InpaintRequest,
        face_detector: FaceDetector,
        report_progress: FractionCallback,
    ) -> None:
        self._media, self._plan, self._face_detector = media, plan, face_detector
        self._remove_ids, self._body_cover_ids, self._only_subjects = request
        self._shots, self._timeline = plan.shots, Timeline(plan.people)
        self._subject_ids = {person.id for person in plan.people if not person.hidden}
        self._window: SlidingWindow | None = None
        self._last_seconds = -np.inf
        self._models: dict[int, BackgroundModel] = {}  # by interval index
        self._cache = ReferenceFrameCache()
        self._static_shots: set[int] = set()
        self._removable: set[ShotPerson] = set()
        if self._only_subjects:
            self._static_shots = find_static_shots(media, plan, report_progress)
        else:
            self._removable = find_removable(
                media, plan, self._remove_ids, self._body_cover_ids, self._cache, report_progress
            )

    def _iter_shot_people(self) -> Iterator[ShotPerson]:
        for person in self._plan.people:
            for track in person.tracks:
                yield from (
                    (shot, person.id) for shot in self._shots.get_indices(track[0][0], track[-1][0])
                )

    @property
    def notices(self) -> list[str]:
        """Messages for the user that say where a blur replaces inpainting."""
        if self._only_subjects:
            shot_count = len(self._shots)
            blurred_count = shot_count - len(self._static_shots)
            summary = f"softened the background in {blurred_count} of {shot_count} shots"
            return [f"{summary}: it could not be estimated"] if blurred_count else []
        rejected = (pair for pair in self._iter_shot_people() if pair not in self._removable)
        blurred_ids = sorted({person_id for _, person_id in rejected} & self._remove_ids)
        id_list = format_truncated_list(list(map(str, blurred_ids)), MAX_LISTED_PEOPLE)
        reason = "as removal would not have been clean"
        return [f"blurred instead of removed, {reason}: person {id_list}"] if blurred_ids else []

    def modifies_range(self, first_pts: int, last_pts: int) -> bool:
        """Return whether any frame from `first_pts` to `last_pts`, inclusive, has a task."""
        shots = self._shots.get_indices(first_pts, last_pts)
        return self._only_subjects or any(shot in self._modified_shots for shot in shots)

    @cached_property
    def _modified_shots(self) -> set[int]:
        body_cover_shots = {
            shot for shot, person in self._iter_shot_people() if person in self._body_cover_ids
        }
        return body_cover_shots | {shot for shot, _ in self._removable}

    def close(self) -> None:
        """Stop reading ahead, and release the reference frames. A later task reopens them."""
        if self._window:
            self._window.close()
        self._window, self._models = None, {}

    def prepare_task(
        self, frame: Frame, redact_heads: Callable[[Frame], None]
    ) -> InpaintTask | None:
        """Return the task for `frame`, or None if it needs none.

        `redact_heads` is called first on a frame whose background must be blurred instead.
        """
        if not self.modifies_range(frame.pts, frame.pts):
            return None
        seconds = self._plan.source.to_seconds(frame.pts)
        if self._window is None or seconds < self._last_seconds:
            self.close()
            if self._only_subjects:
                self._window = open_background_window(self._media, self._plan, with_planes=True)
            else:
                references = self._cache.iter_reference_frames(
                    self._media, self._plan, with_planes=bool(self._removable)
                )
                self._window = SlidingWindow(references, self._media.size)
        self._last_seconds = seconds
        self._window.move_to(seconds)
        present = self._timeline.query(frame.pts)
        target = TargetFrame(
            frame, seconds, self._window.copy_snapshot(), present, self._plan, self._face_detector
        )
        if self._only_subjects:
            layers = self._prepare_layers(target, redact_heads)
            return InpaintTask(target, partial(self._replace_background, target, layers))
        shot = self._shots.get_index(frame.pts)
        removed_ids = {person for person in target.person_ids if (shot, person) in self._removable}
        return InpaintTask(target, partial(self._remove_people, target, removed_ids))

    def _remove_people(self, target: TargetFrame, removed_ids: set[int]) -> set[int]:
        target.fill(removed_ids, self._subject_ids)
        return removed_ids

    def _prepare_layers(
        self, target: TargetFrame, redact_heads: Callable[[Frame], None]
    ) -> list[BackgroundLayer]:
        """Return the models before and after `target`, or none if its background is blurred."""
        if target.anchor.shot not in self._static_shots:
            _ = target.image  # cached now, so that subjects are segmented on unmasked pixels
            redact_heads(target.frame)  # irreversible, which the background blur is not
            return []
        matrices = dict(target.window.find_aligned_references(target.anchor, include_all=True))
        interval, fraction = divmod(target.seconds / MODEL_INTERVAL_SECONDS, 1)
        self._models = {
            index: model
            for index, model in self._models.items()
            if index >= interval and model.reference in matrices
        }
        layers = []
        for index, weight in ((int(interval), 1 - fraction), (int(interval) + 1, fraction)):
            if index not in self._models:
                model_seconds = index * MODEL_INTERVAL_SECONDS
                nearest = min(matrices, key=lambda frame: abs(frame.seconds - model_seconds))
                self._models[index] = build_background_model(target.window, nearest)
            model = self._models[index]
            to_model = matrices[model.reference] @ target.to_anchor
            layers.append(BackgroundLayer(model, to_model, weight))
        return layers

    def _replace_background(self, target: TargetFrame, layers: list[BackgroundLayer]) -> set[int]:
        hidden_ids = target.person_ids - self._subject_ids
        subject_mask = target.build_subject_mask(self._subject_ids & target.person_ids, hidden_ids)
        frame_planes = target.frame.get_writable_planes()
        background_planes = (
            blend_background_layers(frame_planes, target.gray, layers)
            if layers
            else blur_background(frame_planes, subject_mask)
        )
        alpha = cv2.blur(cv2.erode(subject_mask, None), SUBJECT_FEATHER_KERNEL_PX) / as_float32(255)
        for plane, background in zip(frame_planes.planes, background_planes, strict=True):
            weight = cv2.resize(alpha, get_image_size(plane))
            plane[:] = (
                cv2.blendLinear(as_float32(plane), as_float32(background), weight, 1 - weight) + 0.5
            )
        return hidden_ids
