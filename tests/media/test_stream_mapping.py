"""Audio, chapters and subtitles are copied, transcoded or reported as dropped."""

import av
import pytest
from helpers import build_empty_plan, build_region_plan, read_audio, read_stream_types, run_ffmpeg

import blurguard
from blurguard import Settings
from blurguard.errors import MediaError

TINY_CLIP = {"seconds": 0.2, "size": "64x48"}
TWO_AUDIO_OPTIONS = ["-map", "0:v", "-map", "1:a", "-map", "1:a"]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_chapters_and_speech_subtitles_are_kept(write_clip, tmp_path, suffix):
    (tmp_path / "words.srt").write_text(
        "1\n00:00:00,200 --> 00:00:01,000\nHello at 10:30, 3.14 km on\n"
    )
    (tmp_path / "chapters").write_text(
        ";FFMETADATA1\n[CHAPTER]\nTIMEBASE=1/10\nSTART=0\nEND=9\ntitle=Öne\n"
    )
    input_options = [
        "-i",
        tmp_path / "words.srt",
        "-i",
        tmp_path / "chapters",
        "-map_chapters",
        2,
        "-c",
        "copy",
    ]
    codec_options = [
        "-c:s",
        "mov_text" if suffix == ".mp4" else "srt",
        "-metadata:s:s",
        "language=fra",
    ]
    source = run_ffmpeg(
        "-i", write_clip("base.mp4"), *input_options, *codec_options, tmp_path / f"a{suffix}"
    )
    result = blurguard.render(build_region_plan(source))
    with av.open(str(result.output)) as output:
        assert [chapter["metadata"]["title"] for chapter in output.chapters()] == ["Öne"]
        assert output.streams.subtitles[0].language == "fra"
        assert any(b"Hello" in bytes(packet) for packet in output.demux(subtitles=0))
    assert result.notices == ["its subtitles were kept: check that they name no address or person"]
    assert result.dropped == []


def test_unsupported_audio_is_dropped_only_if_another_stream_remains(write_clip):
    def build_apac_plan(name, *map_options):
        path = write_clip(name, "-map", "0:v", *map_options)
        path.write_bytes(path.read_bytes().replace(b"alac", b"apac"))
        return build_empty_plan(path)

    plan = build_apac_plan(
        "both.mov", "-map", "1:a", "-map", "1:a", "-c:a:0", "alac", "-c:a:1", "aac"
    )
    result = blurguard.render(plan)
    assert read_stream_types(result.output) == ["video", "audio"]
    assert "cannot be carried" in result.dropped[0]
    with pytest.raises(MediaError, match=r"its sound .* cannot be copied"):
        blurguard.render(build_apac_plan("alone.mov", "-map", "1:a", "-c:a", "alac"))


def test_audio_that_no_muxer_accepts_is_transcoded_to_flac(write_clip):
    source = write_clip("a.wmv", seconds=0.6)
    result = blurguard.render(build_empty_plan(source))
    assert read_audio(result.output) / 2**31 == pytest.approx(read_audio(source), abs=1e-6)
    assert "FLAC" in result.notices[0]


def test_invalid_utf8_in_a_title_is_replaced(write_clip):
    source = write_clip("a.mkv", "-metadata:s:a", "title=caf\udce9", seconds=0.3)
    with av.open(str(blurguard.render(build_empty_plan(source)).output)) as output:
        assert output.streams.audio[0].metadata["title"] == "caf\ufffd"


def test_error_names_audio_that_mpegts_cannot_hold(write_clip, tmp_path):
    source = write_clip("a.mkv", "-c:a", "flac", seconds=0.4)
    with pytest.raises(blurguard.BlurGuardError, match=r"sound \(flac\) cannot be copied.*mkv"):
        blurguard.render(build_region_plan(source), tmp_path / "a.ts")


@pytest.mark.parametrize(
    ("name", "options", "codec", "expected_suffix"),
    [
        ("a.mp4", ["-c:a", "aac"], "auto", ".mp4"),
        ("a.mp4", ["-c:a", "pcm_alaw", "-f", "mov"], "auto", ".mov"),
        ("a.mp4", ["-c:a", "adpcm_ima_wav", "-f", "mov"], "auto", ".mkv"),
        ("a.mp4", [*TWO_AUDIO_OPTIONS, "-c:a:1", "pcm_mulaw", "-f", "mov"], "auto", ".mov"),
        ("a.avi", [*TWO_AUDIO_OPTIONS, "-c:a:1", "wmav2"], "hevc", ".mkv"),
        ("a.ts", ["-c:a", "flac", "-f", "matroska"], "auto", ".mkv"),
        ("a.mp4", ["-c:a", "libopus"], "prores", ".mkv"),
    ],
)
def test_suffix_changes_to_keep_every_audio_stream(
    write_clip, name, options, codec, expected_suffix
):
    source = write_clip(name, *options, **TINY_CLIP)
    output = blurguard.render(build_empty_plan(source), None, Settings(codec=codec)).output
    assert output.suffix == expected_suffix
    assert read_stream_types(output) == read_stream_types(source)
    assert read_audio(output).size == read_audio(source).size


@pytest.mark.parametrize(
    ("tag", "suffix", "output_tag"),
    [("title", ".mp4", "name"), ("title", ".mkv", "title"), ("handler_name", ".mov", "name")],
)
def test_mp4_track_names_are_kept(write_clip, tmp_path, tag, suffix, output_tag):
    names = ["Mic 1+2 | Host", "Commentary"]
    options = "-metadata:s:a:0", f"{tag}={names[0]}", "-metadata:s:a:1", f"{tag}={names[1]}"
    plan = build_empty_plan(write_clip("a.mp4", *TWO_AUDIO_OPTIONS, *options, **TINY_CLIP))
    result = blurguard.render(plan, tmp_path / f"b{suffix}")
    with av.open(str(result.output)) as output:
        assert [stream.metadata[output_tag] for stream in output.streams.audio] == names
    assert result.dropped == []


@pytest.mark.parametrize(
    ("stream_type", "tag", "suffix", "expected"),
    [
        ("a", "title=SECRET 48.8584 2.2945", ".mp4", "may hold a position"),
        ("a", "handler_name=SECRET cam", ".mp4", "may name the device"),
        ("a", "title=SECRET", ".ts", "track titles"),
        ("v", "title=SECRET", ".mp4", "tags (name)"),
    ],
)
def test_dropped_track_name_is_reported(write_clip, tmp_path, stream_type, tag, suffix, expected):
    source = write_clip("a.mp4", f"-metadata:s:{stream_type}", tag, **TINY_CLIP)
    result = blurguard.render(build_empty_plan(source), tmp_path / f"b{suffix}")
    assert b"SECRET" not in result.output.read_bytes()
    assert expected in result.dropped[0]
