"""Cross-file re-identification, so that the overview shows one card for each person."""

import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from threading import Event
from typing import NamedTuple, TypeVar

import numpy as np

from blurguard.detection.detections import SAME_FACE_IOU
from blurguard.detection.preprocessing import BrightenedImage
from blurguard.media.frame import MediaSource
from blurguard.pipeline.models import load_model_bundle
from blurguard.pipeline.thumbnails import iter_best_images
from blurguard.plan.schema import Person, SourceInfo
from blurguard.recognition.gallery import AppearanceGallery, build_template, crop_person
from blurguard.review.editor import Snapshot
from blurguard.review.file import ReviewFile
from blurguard.review.serialization import JsonObject, compute_fingerprint, is_featured
from blurguard.settings import Settings
from blurguard.utils.geometry import compute_iou

logger = logging.getLogger(__name__)

FileKey = TypeVar("FileKey", bound=Hashable)
PersonKey = tuple[int, int]  # file index, person id


@dataclass(frozen=True)
class GroupingConfig:
    # Upper-body match score above which two people are grouped, if their faces are inconclusive.
    min_match_logit: float = 1.5
    # A candidate is compared with this many of a group's latest members.
    max_compared_members: int = 4
    # Visible people are always compared.
    max_hidden_people_per_file: int = 20


DEFAULT_GROUPING_CONFIG = GroupingConfig()


def extract_appearances(
    media: MediaSource, source: SourceInfo, people: Iterable[Person], settings: Settings
) -> Iterator[tuple[Person, AppearanceGallery]]:
    """Yield each of `people` with a one-template gallery, taken at their best keyframe.

    This decodes a frame for each person, so callers should pass only the people that they need.
    """
    models = load_model_bundle(settings)
    for person, image, box in iter_best_images(media, source, people):
        detections = models.face_detector.detect_rois(BrightenedImage(image), box[None])
        face = next(iter(detections[compute_iou(detections, box) > SAME_FACE_IOU]), box)
        template = build_template(crop_person(image, face), models.face_embedder, use_tokens=True)
        yield person, AppearanceGallery([template], models.context_encoder)


def group_people(
    appearances: Mapping[tuple[FileKey, int], AppearanceGallery],
    settings: Settings,
    config: GroupingConfig = DEFAULT_GROUPING_CONFIG,
) -> list[list[tuple[FileKey, int]]]:
    """Return the (file, person id) keys of `appearances`, clustered greedily by identity.

    Two people of the same file are never in one group.
    """
    face_embedder = load_model_bundle(settings).face_embedder

    def score_match(member: AppearanceGallery, candidate: AppearanceGallery) -> float:
        is_same_face = member.match_faces(candidate, face_embedder)
        if is_same_face is None:
            return member.compute_match_score(candidate)
        return np.inf if is_same_face else -np.inf

    groups: list[list[tuple[FileKey, int]]] = []
    for key, candidate in appearances.items():
        best_score, best_group = config.min_match_logit, None
        for group in groups:
            if any(file_key == key[0] for file_key, _ in group):
                continue
            members = group[-config.max_compared_members :]
            scores = [score_match(appearances[member], candidate) for member in members]
            if min(scores) > -np.inf and max(scores) > best_score:
                best_score, best_group = max(scores), group
        if best_group is None:
            groups.append([key])
        else:
            best_group.append(key)
    return groups


class _AppearanceKey(NamedTuple):
    """Unlike a person id, this changes when the source or the person's tracks do."""

    sha256: str
    fingerprint: str


class Gallery:
    """The featured people of all `files`, as cards with one member for each file."""

    def __init__(
        self,
        files: list[ReviewFile],
        settings: Settings,
        config: GroupingConfig = DEFAULT_GROUPING_CONFIG,
    ) -> None:
        self.version = 0  # increases whenever the groups are recomputed
        self._files = files
        self._settings = settings
        self._config = config
        self._appearances: dict[_AppearanceKey, AppearanceGallery] = {}
        # Maps each grouped person to the first member of their group.
        self._group_keys: dict[tuple[PersonKey, _AppearanceKey], PersonKey] = {}

    def update_groups(self, stop_event: Event) -> None:
        """Regroup if the featured people have changed. Return early once `stop_event` is set."""
        if len(self._files) == 1:
            return
        appearance_keys: dict[PersonKey, _AppearanceKey] = {}
        for file, snapshot in self._iter_ready_files():
            if stop_event.is_set():
                return
            people = file.list_featured_people(snapshot)
            self._cache_appearances(snapshot, people)
            # Every cached person takes part, even beyond the limit on hidden people. Otherwise,
            # hiding a group could split its card.
            for person in people:
                if (appearance_key := _make_appearance_key(snapshot, person)) in self._appearances:
                    appearance_keys[file.index, person.id] = appearance_key
        if appearance_keys.items() == self._group_keys.keys():
            return
        appearances = {key: self._appearances[value] for key, value in appearance_keys.items()}
        groups = group_people(appearances, self._settings, self._config)
        logger.debug("grouped %d people into %d cards", len(appearances), len(groups))
        self._group_keys = {
            (key, appearance_keys[key]): group[0] for group in groups for key in group
        }
        self.version += 1

    def list_cards(self) -> list[list[JsonObject]]:
        """Return each card's serialized members. A person who is not yet grouped has their own."""
        group_keys = self._group_keys
        cards: dict[PersonKey, list[JsonObject]] = {}
        for file, snapshot in self._iter_ready_files():
            for person in filter(is_featured, file.serialize_people(snapshot)):
                key = file.index, person["id"]
                appearance_key = _AppearanceKey(snapshot.source.sha256, person["fingerprint"])
                group_key = group_keys.get((key, appearance_key), key)
                cards.setdefault(group_key, []).append(person | {"file": file.index})
        return list(cards.values())

    def _iter_ready_files(self) -> Iterator[tuple[ReviewFile, Snapshot]]:
        for file in self._files:
            if snapshot := file.get_ready_snapshot():
                yield file, snapshot

    def _cache_appearances(self, snapshot: Snapshot, people: list[Person]) -> None:
        visible = [person for person in people if not person.hidden]
        hidden = [person for person in people if person.hidden]
        missing = [
            person
            for person in visible + hidden[: self._config.max_hidden_people_per_file]
            if _make_appearance_key(snapshot, person) not in self._appearances
        ]
        if missing:
            media, source = snapshot.source.media, snapshot.plan.source
            for person, appearance in extract_appearances(media, source, missing, self._settings):
                self._appearances[_make_appearance_key(snapshot, person)] = appearance


def _make_appearance_key(snapshot: Snapshot, person: Person) -> _AppearanceKey:
    return _AppearanceKey(snapshot.source.sha256, compute_fingerprint(person))
