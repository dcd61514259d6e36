"""The output conforms to the profile, level and parameter sets that its header declares."""

import re
import shutil
import subprocess

import av
import pytest
from helpers import build_empty_plan, build_region_plan

import blurguard
from blurguard.errors import MediaError
from blurguard.media.bitstream.h264 import find_min_level
from blurguard.media.encoder import EncoderLimits
from blurguard.media.validation import check_h264_conformance, check_joins

HRD_OPTIONS = ["-x264-params", "nal-hrd=vbr:vbv-maxrate=900:vbv-bufsize=900:pic-struct=1:cqm=jvt"]


def parse_headers(path):
    """Return the (name, value) syntax elements of the extradata, and those of the packets."""
    if not shutil.which("ffmpeg"):
        pytest.skip("needs ffmpeg")
    command = ["ffmpeg", "-i", path, "-c", "copy", "-bsf:v", "trace_headers", "-f", "null", "-"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return [re.findall(r"(\w+) +[01]+ = (\d+)", part) for part in log.split("Packet:", 1)]


def get_field_values(fields, name):
    return {int(value) for field, value in fields if field == name}


@pytest.mark.parametrize(
    ("name", "options", "suffix"),
    [
        ("main.mp4", ["-profile:v", "main", "-level", "3.0"], ".mp4"),
        ("baseline.mp4", ["-profile:v", "baseline"], ".mov"),
        ("timed.mp4", HRD_OPTIONS, ".mp4"),
        ("repeated.ts", ["-c:v", "libx264"], ".mp4"),
        ("understated.mkv", ["-qp", 4], ".mkv"),
    ],
)
def test_splice_conforms_to_its_sample_entry(write_silent_clip, tmp_path, name, options, suffix):
    source = write_silent_clip(name, "-g", 10, *options, seconds=1.6)
    result = blurguard.render(build_region_plan(source, 0.5, 0.6), tmp_path / f"out{suffix}")
    (source_header, _), (header, stream) = parse_headers(source), parse_headers(result.output)
    assert 0 < result.copied_frames < result.frames
    assert not get_field_values(stream, "nal_unit_type") & {7, 8}
    assert get_field_values(stream, "pic_parameter_set_id") == get_field_values(
        header, "pic_parameter_set_id"
    )
    assert get_field_values(header, "profile_idc") == get_field_values(source_header, "profile_idc")
    with av.open(str(result.output)) as output:
        declared_level = output.streams.video[0].codec_context.extradata[3]
    assert declared_level == max(get_field_values(header, "level_idc"))
    assert name != "main.mp4" or declared_level == 30
    for flag in ("nal_hrd_parameters_present_flag", "pic_struct_present_flag"):
        assert get_field_values(header, flag) == {0}


@pytest.mark.parametrize(
    ("options", "violation"),
    [
        (["-x264-params", "repeat-headers=1"], "outside the sample entry"),
        (HRD_OPTIONS, "timing messages"),
        (["-bsf:v", "h264_metadata=level=1"], "do not fit"),
        (["-qp", 1, "-vf", "noise=alls=60:allf=t"], "bit rate"),
    ],
)
def test_conformance_check_reports_each_violation(write_silent_clip, options, violation):
    with pytest.raises(MediaError, match=violation):
        check_h264_conformance(write_silent_clip("a.mp4", *options))


def test_undecodable_join_is_detected(write_silent_clip):
    path = write_silent_clip("a.mp4", "-g", 20, "-sc_threshold", 0, seconds=2)
    check_joins(path)
    with av.open(path) as container:
        _, join, *_ = (bytes(packet) for packet in container.demux(video=0) if packet.is_keyframe)
    path.write_bytes(path.read_bytes().replace(join, join[:5] + bytes(len(join) - 5)))
    with pytest.raises(MediaError):
        check_joins(path)


def test_declared_level_allows_the_encoded_bit_rate(write_silent_clip):
    check_h264_conformance(
        blurguard.render(build_region_plan(write_silent_clip("a.mp4", seconds=12))).output
    )
    video_formats = [
        (1280, 720, 30),
        (1920, 1080, 30),
        (1920, 1080, 60),
        (3840, 2160, 30),
        (3840, 2160, 60),
    ]
    bits_per_pixel = EncoderLimits().level_bits_per_pixel
    levels = [find_min_level(*video_format, bits_per_pixel) for video_format in video_formats]
    assert levels == [31, 41, 42, 51, 52]


def test_copied_hevc_keeps_its_declared_timing_sei(write_silent_clip):
    x265_params = "log-level=none:hrd=1:vbv-maxrate=900:vbv-bufsize=900"
    source = write_silent_clip("a.mp4", "-c:v", "libx265", "-x265-params", x265_params)
    _, stream = parse_headers(blurguard.render(build_empty_plan(source)).output)
    assert get_field_values(stream, "last_payload_type_byte") >= {0, 1}


def test_mp4_output_has_one_frame_size(write_silent_clip, tmp_path):
    sizes = ("320x180", "160x90")
    parts = [write_silent_clip(f"{size}.ts", "-s", size, "-c:v", "libx264") for size in sizes]
    (tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    output = blurguard.render(build_empty_plan(tmp_path / "a.ts"), tmp_path / "a.mp4").output
    assert not get_field_values(parse_headers(output)[1], "nal_unit_type") & {7, 8}
