"""Scanning and encoding a long video in segments, which here are one or two seconds long."""

import logging
import os
import shutil
from itertools import pairwise

import av
import cv2
import numpy as np
import pytest
from helpers import (
    SAMPLE,
    build_region_plan,
    compute_psnr,
    read_audio,
    read_frames,
    read_raw_frames,
    read_timestamps,
    run_ffmpeg,
    write_test_pattern,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import blurguard
from blurguard import Plan, Settings
from blurguard.errors import MediaError
from blurguard.media.frame import TimeRange, iter_frames_between
from blurguard.media.segments import SegmentIndex, build_segment_index
from blurguard.media.video import Video
from blurguard.pipeline import segments
from blurguard.plan.timeline import Timeline
from blurguard.tracking.sampling import split_scan_segments
from blurguard.utils.checksums import CHECKSUM_SUFFIX, save_checksum
from blurguard.utils.geometry import compute_iou

ONE_WORKER = Settings(jobs=1, overwrite=True)
X265_OPTIONS = "-c:v", "libx265", "-preset", "ultrafast", "-x265-params"


def set_min_segment_seconds(monkeypatch, seconds):
    monkeypatch.setattr("blurguard.media.segments.MIN_SEGMENT_SECONDS", seconds)


@pytest.fixture(autouse=True)
def short_segments(monkeypatch):
    set_min_segment_seconds(monkeypatch, 1.5)


def write_face_clip(path, size, frame_rate):
    """Write an excerpt of the sample that splits into two segments, and return `path`."""
    options = "-vf", f"scale={size},fps={frame_rate}", "-g", (frame_rate + 1) // 2, "-crf", 18
    return run_ffmpeg("-i", SAMPLE, "-t", 3.5, *options, path)


@pytest.fixture(scope="module")
def face_clip(tmp_path_factory):
    return write_face_clip(tmp_path_factory.mktemp("long") / "long.mp4", "384:216", 6)


@pytest.fixture(scope="module")
def pattern_clip(tmp_path_factory):
    """A faceless clip that splits into two segments."""
    path = tmp_path_factory.mktemp("pattern") / "pattern.mp4"
    return write_test_pattern(path, "-r", 4, "-g", 2, seconds=3.5, size="96x64", audio=False)


def process_with_workers(clip, worker_count, directory):
    """Return the plan and the output's content, from a run with a new data directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BLURGUARD_HOME", str(directory / "home"))
        patch.setattr("blurguard.utils.threads._core_limit", 2)  # x264's output depends on it
        (result,) = blurguard.process(clip, directory / "out", Settings(jobs=worker_count))
        assert not list((directory / "home" / "unfinished").iterdir())
        return Plan.load(result.plan), result.output.read_bytes()


def test_people_are_tracked_across_a_segment_boundary(tmp_path, monkeypatch):
    face_clip = write_face_clip(tmp_path / "long.mp4", "480:270", 15)
    assert len(build_segment_index(Video(face_clip)).segment_start_pts) == 2
    segmented = blurguard.analyze(face_clip, ONE_WORKER)
    set_min_segment_seconds(monkeypatch, 100)
    expected = blurguard.analyze(face_clip, ONE_WORKER)
    assert (segmented.source, segmented.cuts) == (expected.source, expected.cuts)
    verdicts = [person.verdict for person in segmented.people]
    assert verdicts == [person.verdict for person in expected.people]
    timeline, expected_timeline = Timeline(segmented.people), Timeline(expected.people)
    matches = []
    for frame in Video(face_clip).iter_frames():
        for expected_entry in expected_timeline.query(frame.pts):
            boxes = [
                entry.box
                for entry in timeline.query(frame.pts)
                if entry.person.hidden == expected_entry.person.hidden
            ]
            matches.append(compute_iou(np.array(expected_entry.box), np.array(boxes)).max() > 0.5)
    assert np.mean(matches) > 0.95


def test_the_result_does_not_depend_on_the_worker_count(face_clip, tmp_path):
    assert len(build_segment_index(Video(face_clip)).segment_start_pts) == 2
    expected_plan, expected_content = process_with_workers(face_clip, 1, tmp_path / "one")
    plan, content = process_with_workers(face_clip, 2, tmp_path / "two")
    assert (plan.people, content) == (expected_plan.people, expected_content)


@pytest.mark.parametrize(
    ("stage", "function_name"), [("analyze", "scan_segment"), ("render", "write_encoded_segment")]
)
def test_an_interrupted_run_resumes_from_its_checkpoints(
    pattern_clip, tmp_path, monkeypatch, caplog, stage, function_name
):
    build_region_plan(pattern_clip).save(tmp_path / "plan.json")  # so that every frame is encoded
    calls, function = [], getattr(segments, function_name)
    monkeypatch.setattr(
        segments, function_name, lambda *arguments: calls.append(1) or function(*arguments)
    )

    def interrupt_second_segment(update):
        if update.stage == stage and len(calls) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        blurguard.process(pattern_clip, tmp_path / "out", ONE_WORKER, interrupt_second_segment)
    assert not list(tmp_path.glob("out/*"))
    with caplog.at_level(logging.INFO, "blurguard"):
        (result,) = blurguard.process(pattern_clip, tmp_path / "out", ONE_WORKER)
    assert len(calls) == 3 and len(read_frames(result.output)) == len(read_frames(pattern_clip))
    assert "2 segments, 1 resumed from checkpoints" in caplog.text


def zero_middle_bytes(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(64))


@pytest.mark.parametrize("stage", ["analyze", "render"])
def test_a_damaged_checkpoint_is_written_again(
    pattern_clip, tmp_path, data_directory, caplog, stage
):
    plan = build_region_plan(pattern_clip)

    def run_stage(progress=None):
        if stage == "analyze":
            return blurguard.analyze(pattern_clip, ONE_WORKER, progress).source
        output = blurguard.render(plan, tmp_path / "out.mp4", ONE_WORKER, progress).output
        return output.rename(tmp_path / "moved.mp4").read_bytes()

    def damage_and_interrupt(update):
        for checksum_path in data_directory.glob(f"unfinished/*/*{CHECKSUM_SUFFIX}"):
            zero_middle_bytes(checksum_path.with_suffix(""))
            raise KeyboardInterrupt

    expected = run_stage()
    with pytest.raises(KeyboardInterrupt):
        run_stage(damage_and_interrupt)
    with caplog.at_level(logging.INFO, "blurguard"):
        assert run_stage() == expected
    assert "does not match its checksum" in caplog.text and "2 segments, 0 resumed" in caplog.text


def test_a_checkpoint_that_is_damaged_during_the_run_is_not_used(
    pattern_clip, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(
        segments, "save_checksum", lambda path: save_checksum(path) or zero_middle_bytes(path)
    )
    with caplog.at_level(logging.INFO, "blurguard"):
        result = blurguard.render(build_region_plan(pattern_clip), tmp_path / "out.mp4", ONE_WORKER)
    assert "does not match its checksum" in caplog.text
    assert len(read_frames(result.output)) == len(read_frames(pattern_clip))


@pytest.mark.parametrize("min_segment_seconds", [1.5, 100])
def test_a_scan_accepts_a_new_ctime_unless_the_content_changed(
    pattern_clip, tmp_path, monkeypatch, min_segment_seconds
):
    set_min_segment_seconds(monkeypatch, min_segment_seconds)
    source = shutil.copyfile(pattern_clip, tmp_path / "a.mp4")
    os.utime(source, (0, 0))

    def rewrite_encoder_tag(update):
        with source.open("r+b") as file:
            content = file.read().replace(b"Lavf", b"LAVF")
            file.seek(0)
            file.write(content)
        os.utime(source, (0, 0))

    blurguard.analyze(source, ONE_WORKER, lambda update: os.utime(source, (0, 0)))
    with pytest.raises(MediaError, match="changed while"):
        blurguard.analyze(source, ONE_WORKER, rewrite_encoder_tag)


@pytest.mark.parametrize("function_name", ["scan_segment", "write_encoded_segment"])
def test_a_failed_segment_falls_back_to_one_pass_and_logs_why(
    pattern_clip, tmp_path, monkeypatch, caplog, data_directory, function_name
):
    def raise_media_error(*arguments):
        raise MediaError("simulated segment failure")

    build_region_plan(pattern_clip).save(tmp_path / "plan.json")  # so that every frame is encoded
    monkeypatch.setattr(segments, function_name, raise_media_error)
    with caplog.at_level(logging.INFO, "blurguard"):
        (result,) = blurguard.process(pattern_clip, tmp_path / "out", ONE_WORKER)
    assert result.ok and "simulated segment failure" in caplog.text
    assert not list((data_directory / "unfinished").iterdir())


def test_checkpoints_of_another_plan_are_not_used_and_forget_deletes_them(tmp_path, data_directory):
    source = write_test_pattern(tmp_path / "a.mp4", "-r", 5, "-g", 4, seconds=4, audio=False)
    output = tmp_path / "out.mp4"

    def interrupt_near_end(update):
        if update.fraction > 0.7:
            raise KeyboardInterrupt

    def render_partially(box):
        plan = build_region_plan(source, box=box)
        with pytest.raises(KeyboardInterrupt):
            blurguard.render(plan, output, ONE_WORKER, interrupt_near_end)
        assert len(list(data_directory.glob(f"unfinished/*/*{CHECKSUM_SUFFIX}"))) == 1

    render_partially((10, 10, 50, 50))
    blurguard.render(build_region_plan(source, box=(200, 100, 300, 170)), output, ONE_WORKER)
    assert np.ptp(read_frames(output)[0][110:160, 210:290]) < 12
    render_partially((100, 10, 150, 50))
    blurguard.forget(source)
    assert not list((data_directory / "unfinished").iterdir())


@pytest.mark.parametrize(
    ("name", "options", "suffix", "masked_seconds"),
    [
        ("b-frames.mp4", ("-g", 8), ".mp4", (0, None)),
        ("spliced.mp4", ("-g", 4), ".mp4", (1.7, 3.7)),
        ("spliced.mkv", ("-g", 4, "-c:a", "aac"), ".ts", (1.7, 3.7)),
        ("encoded.mkv", ("-g", 8), ".mkv", (0, None)),
        (
            "open.mov",
            (*X265_OPTIONS, "keyint=8:log-level=none", "-pix_fmt", "yuv420p10le"),
            ".mov",
            (0, None),
        ),
        ("vp9.webm", ("-g", 8, "-deadline", "realtime", "-cpu-used", 8), ".webm", (0, None)),
        ("prores.mov", ("-c:v", "prores", "-pix_fmt", "yuv422p10le"), ".mov", (1, 4)),
    ],
)
def test_segmented_encoding_matches_a_single_pass(
    tmp_path, monkeypatch, caplog, name, options, suffix, masked_seconds
):
    source = write_test_pattern(tmp_path / name, "-r", 10, *options, seconds=5, size="160x120")
    assert len(build_segment_index(Video(source)).segment_start_pts) == 3
    plan = build_region_plan(source, *masked_seconds)
    with caplog.at_level(logging.INFO, "blurguard.media.writer"):
        segmented = blurguard.render(plan, tmp_path / f"segmented{suffix}", ONE_WORKER)
    (attempt,) = (message for message in caplog.messages if "write attempt:" in message)
    assert "segmented" in attempt.partition("write attempt:")[2]
    set_min_segment_seconds(monkeypatch, 100)
    expected = blurguard.render(plan, tmp_path / f"expected{suffix}", ONE_WORKER)
    assert segmented.copied_frames == expected.copied_frames
    assert np.allclose(read_timestamps(segmented.output), read_timestamps(source), atol=0.002)
    assert np.array_equal(read_audio(segmented.output), read_audio(expected.output))
    assert min(map(compute_psnr, read_frames(segmented.output), read_frames(expected.output))) > 30


def test_a_cluster_processes_the_segments_and_a_known_person_spans_them(face_clip, tmp_path):
    from distributed import LocalCluster

    reference = tmp_path / "me.png"
    cv2.imwrite(str(reference), read_frames(SAMPLE)[27][70:470, 215:485])
    local = {"host": "127.0.0.1", "processes": False, "protocol": "tcp"}
    local |= {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=1, threads_per_worker=2, **local) as cluster:
        run_settings = Settings(everyone=True, keep=reference, scheduler=cluster.scheduler_address)
        (result,) = blurguard.process(face_clip, tmp_path / "out", run_settings)
        assert cluster.scheduler.n_tasks == 4
    (visible,) = result.visible
    assert visible.name == "me.png" and visible.spans[0][1] - visible.spans[0][0] > 3.3


def test_each_frame_is_in_one_segment_although_an_edit_list_discards_some(tmp_path):
    untrimmed = write_test_pattern(tmp_path / "a.mp4", "-g", 20, seconds=6, size="160x120")
    video = Video(run_ffmpeg("-ss", 0.5, "-i", untrimmed, "-c", "copy", tmp_path / "trimmed.mp4"))
    index = build_segment_index(video)
    full_range = TimeRange(*index.frame_pts[[0, -1]].tolist())
    time_ranges = [time_range for _, time_range in index.split_range(full_range)]
    frames = [
        frame
        for time_range in time_ranges
        for frame in iter_frames_between(video.iter_frames(time_range.first_pts), *time_range)
    ]
    assert len(time_ranges) == 3
    raw_frames = [frame.av_frame.to_ndarray().tobytes() for frame in frames]
    assert raw_frames == read_raw_frames(video.path)


def test_h264_with_open_gops_is_not_split(tmp_path):
    options = "-x264-params", "open-gop=1:keyint=20:scenecut=0:b-adapt=0"
    source = write_test_pattern(tmp_path / "open.mp4", *options, seconds=5, size="160x120")
    with av.open(str(source)) as container:
        assert sum(packet.is_keyframe for packet in container.demux(video=0)) > 3
    assert build_segment_index(Video(source)) is None


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.sets(st.integers(0, 400), min_size=2), st.data())
def test_split_ranges_tile_any_range_and_scan_segments_overlap(pts_set, data):
    frame_pts = sorted(pts_set)
    start_pts = sorted({frame_pts[0], *data.draw(st.sets(st.sampled_from(frame_pts)))})
    time_range = TimeRange(*sorted(data.draw(st.tuples(*[st.sampled_from(frame_pts)] * 2))))
    subranges = SegmentIndex(np.array(frame_pts), start_pts).split_range(time_range)
    tiled_pts = [pts for _, (first, last) in subranges for pts in frame_pts if first <= pts <= last]
    first_pts, last_pts = time_range
    assert tiled_pts == [pts for pts in frame_pts if first_pts <= pts <= last_pts]
    assert all(start_pts[index] <= subrange.first_pts for index, subrange in subranges)
    scan_segments = split_scan_segments(time_range, start_pts, 0.1)
    assert scan_segments[0].time_range.first_pts == first_pts
    assert scan_segments[-1].time_range.last_pts == last_pts
    for earlier, later in pairwise(scan_segments):
        assert earlier.next_start_pts == later.time_range.first_pts < later.previous_end_pts
        assert later.previous_end_pts == earlier.time_range.last_pts
