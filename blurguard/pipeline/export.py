"""Exporting a plan for other tools, as a matte video or as MOT-format tracks."""

import csv
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from enum import IntEnum
from pathlib import Path

import numpy as np

from blurguard.errors import OutputError, UsageError
from blurguard.media.auxiliary_video import MATTE_MUXERS, write_matte
from blurguard.media.frame import MediaSource
from blurguard.media.segments import read_frame_pts
from blurguard.media.video import Video
from blurguard.pipeline.render_options import create_matte_generator
from blurguard.pipeline.source import open_plan_source
from blurguard.plan.plan import Plan
from blurguard.plan.timeline import Timeline
from blurguard.progress import ProgressCallback, make_stage_reporter
from blurguard.settings import PathLike
from blurguard.utils.arguments import check_argument_types
from blurguard.utils.filesystem import is_same_file, remove_stale_partial_files, write_atomically

MOT_SUFFIXES = (".csv", ".txt")


class MotClass(IntEnum):
    """The values of the class column."""

    HIDDEN = 1
    KEPT = 2


@check_argument_types
def export(
    plan: Plan, dst: PathLike, *, overwrite: bool = False, progress: ProgressCallback | None = None
) -> None:
    """Write `plan` to `dst`: a matte for .mov, .mp4 or .mkv, and MOT tracks for .csv or .txt.

    An existing `dst` is replaced only with `overwrite`, and never if it is the source.
    """
    output = Path(dst)
    suffix = output.suffix.lower()
    if suffix not in (*MATTE_MUXERS, *MOT_SUFFIXES):
        raise UsageError(
            f"{output} must end in {', '.join(MATTE_MUXERS)} for a matte, or .csv for tracks"
        )
    media = open_plan_source(plan)
    if is_same_file(output, media.path):
        raise OutputError(f"{output} is the source itself")
    if output.exists() and not overwrite:
        raise OutputError(f"{output} exists: pass --overwrite")
    plan = plan.resolve()
    on_fraction = make_stage_reporter(progress, media.path, "render")
    remove_stale_partial_files(output)
    with write_atomically(output) as partial_path, closing(_iter_pts(media, plan)) as frame_pts:
        if suffix in MOT_SUFFIXES:
            with partial_path.open("w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows(_iter_mot_rows(plan, frame_pts))
        elif isinstance(media, Video):
            render_matte = create_matte_generator(media, plan)
            mattes = ((pts, render_matte(pts)) for pts in frame_pts)
            write_matte(media, partial_path, MATTE_MUXERS[suffix], mattes, on_fraction)
        else:
            raise UsageError("a matte is for video; export a photo's boxes as .csv")
        media.file_monitor.check_unchanged(plan.source.sha256)


def _iter_pts(media: MediaSource, plan: Plan) -> Generator[int, None, None]:
    """Yield every frame's pts, from the packets if they match the plan, or else by decoding."""
    packet_pts = read_frame_pts(media) if isinstance(media, Video) else None
    if packet_pts is not None and len(packet_pts) == plan.source.frames:
        yield from packet_pts.tolist()
    else:
        with closing(media.iter_frames()) as frames:
            yield from (frame.pts for frame in frames)


def _iter_mot_rows(plan: Plan, frame_pts: Iterable[int]) -> Iterator[list[float]]:
    """Yield (frame, id, left, top, width, height, 1, class, 1). Frames and pixels are 1-based."""
    timeline = Timeline(plan.people)
    for frame_number, pts in enumerate(frame_pts, 1):
        entries_by_id = {entry.person.id: entry for entry in timeline.query(pts)}
        for person_id, entry in sorted(entries_by_id.items()):
            x1, y1, x2, y2 = entry.box
            box = np.round([x1 + 1, y1 + 1, x2 - x1, y2 - y1], 1).tolist()
            mot_class = MotClass.HIDDEN if entry.person.hidden else MotClass.KEPT
            yield [frame_number, person_id, *box, 1, mot_class.value, 1]
