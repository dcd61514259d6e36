"""Loading, editing and saving plan files, and rejecting invalid ones."""

import json

import numpy as np
import pytest
from helpers import ROOT, write_test_pattern

import blurguard
from blurguard.errors import PlanError
from blurguard.plan import storage
from blurguard.plan.plan import Plan

PLAN_V1 = ROOT / "tests" / "stored" / "plan-1.json"


def write_edited_plan(tmp_path, old, new):
    assert old in PLAN_V1.read_text()
    (tmp_path / "plan.json").write_text(PLAN_V1.read_text().replace(old, new, 1))
    return tmp_path / "plan.json"


def test_a_version_1_plan_loads_completely():
    plan, fields = Plan.load(PLAN_V1), json.loads(PLAN_V1.read_text())
    assert json.loads(plan.to_json())["people"] == fields["people"]
    assert plan.cuts == fields["cuts"] and plan.source.path == str(PLAN_V1.parent / "clip.mp4")


@pytest.mark.parametrize("seed", range(8))
def test_random_edits_survive_a_round_trip(seed, tmp_path):
    rng, plan = np.random.default_rng(seed), Plan.load(PLAN_V1)
    for _ in range(10):
        person = plan.people[rng.integers(len(plan.people))]
        start, end = plan.spans(person)[0]
        rng.choice(
            [
                lambda p=person: plan.keep(p.id),
                lambda p=person: plan.hide(p.id, "solid"),
                lambda p=person: setattr(p, "name", 'Zoë "=1+1" \udcff\n'[: rng.integers(9)]),
                lambda: plan.add_region((1, 2, 30, 40), rng.random(), 1 + rng.random()),
                lambda p=person, a=start, b=end: b - a > 0.01 and plan.split(p.id, (a + b) / 2),
            ]
        )()
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan


def test_the_second_half_of_a_split_subject_is_hidden():
    plan = Plan.load(PLAN_V1)
    tail = plan.split(1, 1.0)
    assert tail.hidden and not plan.person(1).hidden
    assert plan.spans(tail)[0][0] == 1.0 and plan.spans(plan.person(1))[-1][1] < 1.0
    with pytest.raises(PlanError, match="both sides"):
        plan.split(1, 1.5)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_loads_in_text_editor_encodings(tmp_path, encoding):
    text = PLAN_V1.read_text().replace('"hide"', '"Hide "').replace("\n", "\r\n")
    (tmp_path / "plan.json").write_bytes(text.encode(encoding))
    assert Plan.load(tmp_path / "plan.json").people == Plan.load(PLAN_V1).people


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version: 3 is newer"),
        ('"blurguard-plan"', '"other"', "format"),
        ('"verdict": "hide"', '"verdict": "maybe"', r"people\[1\].verdict"),
        ('"verdict": "hide"', '"verdikt": "hide"', "did you mean verdict"),
        ('"verdict": "hide"', '"verdict": "hide", "verdict": "keep"', "verdict: given twice"),
        ('"id": 2', '"id": 1', r"people\[1\].id: 1 is used twice"),
        ("[0,100,40,160,120]", "[0,170,40,160,120]", r"people\[0\].tracks\[0\]: box 0"),
        ("[12800,", "[0,", "later than the one before"),
        ("[25088,", "[95088,", "times must lie between"),
        ('"people": [', '"people": [,', "line 7"),
        ('"verdict": "hide",', "", r"line 20: people\[1\].verdict: Field required"),
    ],
)
def test_an_invalid_plan_error_names_the_field(tmp_path, old, new, message):
    with pytest.raises(PlanError, match=message):
        Plan.load(write_edited_plan(tmp_path, old, new))


def test_an_oversized_plan_is_rejected_before_it_is_read(tmp_path):
    with (tmp_path / "plan.json").open("wb") as file:
        file.truncate(storage.MAX_PLAN_BYTES + 1)
    with pytest.raises(PlanError, match="past the limit"):
        Plan.load(tmp_path / "plan.json")


def test_an_endless_stream_is_rejected_at_the_size_limit(monkeypatch):
    monkeypatch.setattr(storage, "MAX_PLAN_BYTES", 2**20)
    with pytest.raises(PlanError, match="past the limit of 1 MB"):
        Plan.load("/dev/zero")


def test_a_plan_for_another_video_is_rejected(tmp_path):
    with pytest.raises(PlanError, match=r"source\.sha256"):
        blurguard.render(
            Plan.load(PLAN_V1), tmp_path / "out.mp4", src=write_test_pattern(tmp_path / "other.mp4")
        )
    assert not (tmp_path / "out.mp4").exists()


@pytest.mark.parametrize("field", ["width", "height", "frames"])
def test_edited_source_metadata_is_rejected(sample_plan, tmp_path, field):
    sample_plan.people = []
    setattr(sample_plan.source, field, getattr(sample_plan.source, field) + 512)
    with pytest.raises(blurguard.BlurGuardError, match=rf"source\.{field}"):
        blurguard.render(sample_plan, tmp_path / "out.mp4")
