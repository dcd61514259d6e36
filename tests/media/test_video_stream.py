"""Generated dts values are valid, and an aborted splice shuts down in order."""

import numpy as np
import pytest
from helpers import build_region_plan

import blurguard
from blurguard.media import video_stream
from blurguard.media.video_stream import DtsGenerator
from blurguard.rendering.renderer import PlanRenderer


@pytest.mark.parametrize("seed", range(12))
def test_dts_increases_and_never_exceeds_pts(seed):
    rng = np.random.default_rng(seed)
    display_pts = np.cumsum(rng.integers(1, 4000, 41)).tolist()
    packet_pts = display_pts[:1] + [
        display_pts[start + offset] for start in range(1, 41, 4) for offset in (3, 1, 0, 2)
    ]
    generator = DtsGenerator(2, 1000)
    for pts in display_pts:
        generator.push_pts(pts)
    dts = [generator.pop_dts() for _ in packet_pts]
    assert np.all(np.diff(dts) > 0)
    assert np.all(np.less_equal(dts, packet_pts))


def test_aborted_splice_stops_rendering_before_it_closes_the_source(write_clip, monkeypatch):
    events, render, close = [], PlanRenderer.__call__, video_stream._PacketReader.close

    def record_render(renderer, frames):
        try:
            yield from render(renderer, frames)
        finally:
            events.append("rendering stopped")

    def raise_interrupted(*_):
        raise InterruptedError

    monkeypatch.setattr("blurguard.media.video_stream._rebuild_packet", raise_interrupted)
    monkeypatch.setattr(
        video_stream._PacketReader, "close", lambda reader: events.append("closed") or close(reader)
    )
    monkeypatch.setattr(PlanRenderer, "__call__", record_render)
    source = write_clip("a.mp4", "-g", 100, "-sc_threshold", 0, seconds=8)
    with pytest.raises(blurguard.BlurGuardError):
        blurguard.render(build_region_plan(source, 0, 3.9))
    assert events[:2] == ["rendering stopped", "closed"]
