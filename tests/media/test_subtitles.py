"""Only speech and its styling pass the subtitle filter."""

import pytest
from helpers import build_empty_plan, read_stream_types, run_ffmpeg

import blurguard
from blurguard.media.subtitles import is_caption_track, is_safe_title, is_speech, parse_cue

TELEMETRY_LINES = [
    "48°51'30\"N 2°17'40\"E",
    "N48 51 30 E2 17 40",
    "$GNGLL,4851.504,N,00217.670,E",
    "04/01/2027 10:30",
    "Recorded on Monday 4 January 2027 at 10:30",
    "10:30:15",
    "4 January 2027",
    "latitude 48.85 longitude 2.29",
    "8FW4V75V+8Q",
    "31U 448252 5411944",
    "٤٨.٨٥٨٤",
]


@pytest.mark.parametrize("line", [*TELEMETRY_LINES, '<font size="28" gps="48.8584">Hello</font>'])
def test_coordinates_and_dates_are_not_speech(line):
    assert not parse_cue("subrip", line.encode()).is_safe


@pytest.mark.parametrize(
    "line",
    ["¿Qué tal? — Bien…", "三時に会いましょう。", "♪ [music] ♪", "It cost $1,000 in 1999.", "3"],
)
def test_speech_is_accepted_in_any_language(line):
    assert is_speech(line)
    assert parse_cue("subrip", f"<i>{line}</i>".encode()).is_safe


def test_sensor_readings_are_not_a_caption_track():
    assert not is_caption_track(
        [parse_cue("subrip", b"speed %d km/h" % speed) for speed in range(40, 50)]
    )


@pytest.mark.parametrize(
    "line",
    [
        "[latitude: 48.858400] [longitude: 2.294500]",
        "F/2.8, GPS (2.2945, 48.8584, 19), D 5m",
        "HOME(2.2945,48.8584) 2020.01.02 03:04:05",
    ],
)
def test_drone_telemetry_subtitles_are_dropped(write_clip, tmp_path, line):
    (tmp_path / "gps.srt").write_text(f"1\n00:00:00,000 --> 00:00:01,000\n{line}\n")
    source = run_ffmpeg(
        "-i",
        write_clip("base.mp4"),
        "-i",
        tmp_path / "gps.srt",
        "-c",
        "copy",
        "-c:s",
        "mov_text",
        tmp_path / "a.mp4",
    )
    result = blurguard.render(build_empty_plan(source))
    assert read_stream_types(result.output) == ["video", "audio"]
    assert "position" in result.dropped[0]


@pytest.mark.parametrize(
    ("codec", "suffix"), [("mov_text", ".mp4"), ("ass", ".mkv"), ("webvtt", ".mkv")]
)
def test_unsafe_cue_is_dropped_and_speech_is_kept(write_silent_clip, tmp_path, codec, suffix):
    lines = ["Hello", "<i>there</i>", "04.01.2027", "and", "goodbye"]
    cues = (
        f"{index}\n00:00:00,{index}00 --> 00:00:00,{index}90\n{line}\n\n"
        for index, line in enumerate(lines)
    )
    (tmp_path / "a.srt").write_text("".join(cues))
    inputs = "-i", write_silent_clip("base.mp4", seconds=0.4), "-i", tmp_path / "a.srt"
    source = run_ffmpeg(*inputs, "-c", "copy", "-c:s", codec, tmp_path / f"a{suffix}")
    result = blurguard.render(build_empty_plan(source))
    text = run_ffmpeg("-i", result.output, tmp_path / "b.srt").read_text()
    assert [line in text for line in lines] == [True, True, False, True, True]
    assert "00:00:00,100 --> 00:00:00,190" in text
    assert "subtitle lines" in result.dropped[-1]


def test_ass_subtitles_keep_only_text_and_styling(write_silent_clip, tmp_path):
    style = "Style: Sign,Arial,20,&H00FFFFFF"
    (tmp_path / "a.ass").write_text(
        "[Script Info]\n; SECRET\nTitle: SECRET\nScriptType: v4.00+\nPlayResX: 320\n"
        "[Aegisub Project Garbage]\nVideo File: /home/SECRET/a.mp4\n"
        f"[V4+ Styles]\nFormat: Name, Fontname, Fontsize, PrimaryColour\n{style}\n[Events]\n"
        "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
        "Comment: 0,0:00:00.00,0:00:00.20,Sign,,0,0,0,,SECRET\n"
        "Dialogue: 0,0:00:00.00,0:00:00.20,Sign,SECRET,0,0,0,SECRET,{SECRET}{\\pos(10,20)}Hi, you\n"
    )
    inputs = "-i", write_silent_clip("base.mp4", seconds=0.4), "-i", tmp_path / "a.ass"
    title = "-metadata:s:s", "title=04/01/2027 SECRET"
    result = blurguard.render(
        build_empty_plan(run_ffmpeg(*inputs, *title, "-c", "copy", tmp_path / "a.mkv"))
    )
    text = run_ffmpeg("-i", result.output, "-c:s", "copy", tmp_path / "b.ass").read_text()
    assert b"SECRET" not in result.output.read_bytes()
    assert len(result.dropped) == 2
    assert style in text
    assert "PlayResX: 320" in text
    assert "{\\pos(10,20)}Hi, you" in text


@pytest.mark.parametrize(
    "title",
    [
        "Intro | Setup",
        "Mic + Desktop",
        "Mic 1+2",
        "AC3 5.1",
        "Part 1/3",
        "Day 2: Part 3",
        "Before → After ★ <live>",
        "C++ = fun™ ©",
        "360° tour",
        "Stereo 2.0 @ 48 kHz, 24-bit",
    ],
)
def test_title_may_have_symbols_and_small_numbers(title):
    assert is_safe_title(title)


@pytest.mark.parametrize(
    "title",
    [*TELEMETRY_LINES, "48°N", "180° W", "alt=120", "V75V+8Q Paris", "N48|E2", "01/02/03", "4+1+7"],
)
def test_title_may_not_have_coordinates_or_dates(title):
    assert not is_safe_title(title)
