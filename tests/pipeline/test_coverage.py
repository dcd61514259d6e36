"""Whether one render hides everything that another hides."""

import pytest

from blurguard import Plan, Settings
from blurguard.pipeline.coverage import Coverage
from blurguard.plan.schema import Person, SourceInfo
from blurguard.plan.tracks import make_static_track

SOURCE = SourceInfo(
    path="a.mp4",
    sha256="0",
    width=640,
    height=360,
    frames=101,
    time_base=(1, 100),
    start=0,
    end=100,
)


def make_person(verdict="hide", kind="face", x=100, size=40, pts_range=(0, 100), **fields):
    track = make_static_track((x, x, x + size, x + size), *pts_range)
    return {"verdict": verdict, "kind": kind, "tracks": [track], **fields}


def make_coverage(people, **settings):
    people = [Person(id=index, **fields) for index, fields in enumerate(people, 1)]
    return Coverage(Plan(source=SOURCE, people=people), Settings(**settings))


FACE = make_person()
REGION = make_person(kind="region")
CLEAR_AREA = make_person("keep", "clear", x=90, size=30)
CASES = {
    "another style": ([FACE], [make_person(style="solid")], True),
    "a new keep": ([FACE], [make_person("keep")], True),
    "a new hide": ([make_person("keep")], [FACE], False),
    "a newly found face": ([FACE], [FACE, make_person(x=200)], False),
    "a shifted box": ([FACE], [make_person(x=103)], True),
    "a longer track": ([make_person(pts_range=(0, 90))], [FACE], False),
    "a split": ([make_person(pts_range=(0, 41)), make_person(pts_range=(42, 100))], [FACE], True),
    "a gap": ([make_person(pts_range=(0, 41)), make_person(pts_range=(45, 100))], [FACE], False),
    "a kept face over a mask": ([make_person(x=102), make_person("keep")], [FACE], False),
    "a face under a region": ([make_person("keep"), REGION], [FACE], True),
    "a smaller region": ([REGION], [make_person(kind="region", size=30)], True),
    "a larger region": ([REGION], [make_person(kind="region", size=44)], False),
    "a new body cover": ([FACE], [make_person(cover="body")], False),
    "a dropped body cover": ([make_person(cover="body")], [FACE], True),
    "the same clear area": ([FACE, CLEAR_AREA], [FACE, CLEAR_AREA], True),
    "a removed clear area": ([FACE, CLEAR_AREA], [FACE], False),
    "a removed distant clear area": ([FACE, make_person("keep", "clear", x=300)], [FACE], True),
}


@pytest.mark.parametrize(("earlier", "required", "expected"), CASES.values(), ids=CASES)
def test_inclusion_follows_the_masks(earlier, required, expected):
    assert make_coverage(earlier).includes(make_coverage(required)) == expected


@pytest.mark.parametrize("settings", [{"cover": "body"}, {"only_subjects": True}])
def test_inclusion_follows_the_options(settings):
    default, stricter = make_coverage([FACE]), make_coverage([FACE], **settings)
    assert stricter.includes(default) and not default.includes(stricter)
