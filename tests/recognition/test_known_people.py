"""`--keep`, `--hide` and the cast, from the reference photo to the output's pixels."""

import json
import logging
import re
import shutil

import cv2
import numpy as np
import pytest
from dlib_embedder import DlibEmbedder
from helpers import (
    PASSER_BY_BOXES,
    ROOT,
    SAMPLE,
    SUBJECT_BOX,
    ArraySource,
    measure_detail_retention,
    read_frames,
    run_ffmpeg,
)
from scripted_analysis import patch_scan_cache

import blurguard
from blurguard import Settings
from blurguard.errors import BlurGuardError
from blurguard.media.source import open_media
from blurguard.pipeline.analyze import analyze_media
from blurguard.pipeline.render_options import create_renderer
from blurguard.recognition import store
from blurguard.review.gallery import extract_appearances, group_people

ONLY_SUBJECT = [True, False, False, False]


@pytest.fixture
def cached_clip(short_clip, monkeypatch):
    """`short_clip`, with one scan shared between the tests."""
    patch_scan_cache(monkeypatch)
    return short_clip


@pytest.fixture(scope="module")
def dlib_embedder():
    return DlibEmbedder()


@pytest.fixture
def with_face_embedder(dlib_embedder, monkeypatch):
    monkeypatch.setattr("blurguard.features.embedding.load_face_embedder", lambda *_: dlib_embedder)


def measure_visibility(source, output):
    """Return whether the subject and each passer-by is visible in the first frame of `output`."""
    before, after = read_frames(source)[0], read_frames(output)[0]
    boxes = SUBJECT_BOX, *PASSER_BY_BOXES
    return [measure_detail_retention(before, after, box) > 0.5 for box in boxes]


def process_clip(clip, **settings):
    """Return the visibility of each person after processing `clip`, and the joined notices."""
    (result,) = blurguard.process(clip, None, Settings(**settings))
    return measure_visibility(clip, result.output), " ".join(result.notices)


def write_absent_person(sample_frame, path):
    """Write a passer-by's face over clothes and a background that the sample lacks."""
    image = np.full((420, 300, 3), (40, 220, 240), np.uint8)
    face = sample_frame[272:362, 60:125]
    image[40:220, 85:215] = cv2.resize(face, (130, 180), interpolation=cv2.INTER_CUBIC)
    cv2.imwrite(str(path), image)
    return path


def test_keep_with_everyone_leaves_only_the_reference_visible(short_clip, photos, caplog):
    with caplog.at_level(logging.INFO, "blurguard"):
        visibility, notices = process_clip(short_clip, everyone=True, keep=photos["subject"])
    assert visibility == ONLY_SUBJECT
    assert "subject.png was found by clothes and hair at 0:00.0" in notices
    assert "SFace is missing" in notices
    assert re.search(r"subject.png matched \d+ of \d+ track runs by appearance", caplog.text)


@pytest.mark.parametrize(("name", "person_index"), [("subject", 0), ("navy", 1), ("green", 3)])
def test_documented_keep_example_keeps_only_the_reference(
    cli, cached_clip, photos, tmp_path, name, person_index
):
    page = (ROOT / "docs" / "known-people.md").read_text("utf-8")
    command = re.search(r"^blurguard (run .*--keep me.jpg)", page, re.MULTILINE)[1]
    shutil.copy(cached_clip, tmp_path / "clip.mp4")
    cv2.imwrite(str(tmp_path / "me.jpg"), cv2.imread(str(photos[name])))
    assert cli(*command.split()).returncode == 0
    visibility = measure_visibility(cached_clip, tmp_path / "clip.blurguard.mp4")
    assert np.flatnonzero(visibility).tolist() == [person_index]


def test_hide_takes_precedence_over_keep(cached_clip, photos):
    visibility, _ = process_clip(cached_clip, keep=[photos["subject"]], hide=[photos["subject"]])
    assert not any(visibility)


def test_two_photos_with_one_file_name_are_two_people(cached_clip, photos, tmp_path):
    paths = [tmp_path / name / "kid.png" for name in ("navy", "subject")]
    for path in paths:
        path.parent.mkdir()
        shutil.copy(photos[path.parent.name], path)
    plan = blurguard.analyze(cached_clip, Settings(hide=paths[::-1]))
    assert sorted(person.name for person in plan.people if person.name) == list(map(str, paths))


def test_subject_beside_the_hidden_person_stays_visible(cached_clip, photos):
    assert process_clip(cached_clip, hide=[photos["navy"]])[0] == ONLY_SUBJECT


def test_absent_person_uncovers_nobody_and_hide_fails_safe(cached_clip, sample_frame, tmp_path):
    reference = write_absent_person(sample_frame, tmp_path / "other.png")
    visibility, notices = process_clip(cached_clip, everyone=True, keep=[reference])
    assert not any(visibility) and "other.png was not found" in notices
    visibility, notices = process_clip(cached_clip, hide=[reference])
    assert not any(visibility) and "not shown to be someone other than other.png" in notices


def test_face_embedding_excludes_a_subject_from_hide(with_face_embedder, sample_frame, tmp_path):
    cv2.imwrite(str(tmp_path / "alone.png"), sample_frame[:, 170:560])
    reference = write_absent_person(sample_frame, tmp_path / "other.png")
    (result,) = blurguard.process(tmp_path / "alone.png", None, Settings(hide=[reference]))
    assert result.kept == 1


def test_face_is_recognized_in_other_clothes(
    with_face_embedder, cached_clip, sample_frame, tmp_path
):
    recolored = sample_frame[:, 130:560].copy()
    recolored[275:] = recolored[275:, :, ::-1] // 2 + (0, 100, 0)
    cv2.imwrite(str(tmp_path / "recolored.png"), recolored)
    visibility, notices = process_clip(
        cached_clip, everyone=True, keep=[tmp_path / "recolored.png"]
    )
    assert visibility == ONLY_SUBJECT and "found by face" in notices


def test_same_clothes_do_not_uncover_another_face(
    with_face_embedder, cached_clip, sample_frame, tmp_path
):
    impostor, face = sample_frame[:, 130:560].copy(), sample_frame[298:356, 71:115]
    impostor[125:262, 168:272] = cv2.resize(face, (104, 137), interpolation=cv2.INTER_CUBIC)
    cv2.imwrite(str(tmp_path / "impostor.png"), impostor)
    visibility, _ = process_clip(cached_clip, everyone=True, keep=[tmp_path / "impostor.png"])
    assert not visibility[0]


@pytest.mark.parametrize("is_inverted", [False, True], ids=["turned away", "upside down"])
def test_hidden_person_is_tracked_without_a_visible_face(sample_frame, photos, is_inverted):
    mirrored = sample_frame[:, 130:560, ::-1]
    front = cv2.resize(mirrored, None, fx=0.4, fy=0.4, interpolation=cv2.INTER_AREA)
    back = front.copy()
    back[55:105, 64:112] = cv2.resize(front[34:54, 70:108], (48, 50))  # hair replaces the face
    if is_inverted:
        back = back[::-1, ::-1]
    images = []
    for index in range(90):
        image = np.full((360, 640, 3), (90, 110, 150), np.uint8)
        image[80:296, 100 + 3 * index :][:, :172] = front if index < 20 else back
        images.append(image)
    media, settings = ArraySource(images), Settings(hide=[photos["subject"]], style="solid")
    plan = analyze_media(media, SAMPLE, "", settings)
    plan.people = [person for person in plan.people if person.name]
    rendered = list(create_renderer(media, plan, settings)(media.iter_frames()))
    head_y = 296 - 78 if is_inverted else 80 + 78
    for index in (60, 70, 80):
        head_x = 186 + 3 * index
        assert np.ptp(rendered[index].pixels[head_y - 8 : head_y + 8, head_x - 8 : head_x + 8]) == 0


def test_cast_is_private_and_removal_deletes_the_file(cli, cached_clip, photos, data_directory):
    assert cli("cast", "add", "../Zoë", photos["subject"]).returncode == 0
    (path,) = (data_directory / "cast").iterdir()
    assert (path.stat().st_mode & 0o077, path.parent.stat().st_mode & 0o077) == (0, 0)
    listing = json.loads(cli("cast", "list", "--json").stdout)
    assert listing["cast"] == [{"name": "../Zoë", "views": 1}]
    assert process_clip(cached_clip, everyone=True, keep=["../zoë"])[0][0]
    assert cli("cast", "remove", "../Zoë").returncode == 0 and not path.exists()
    assert cli("cast", "remove", "../Zoë").returncode == 2


def test_enrollment_from_a_plan_and_reanalysis_after_the_member_changes(
    cli, cached_clip, sample_plan, photos, tmp_path
):
    sample_plan.save(tmp_path / "plan.json")
    subject_id = next(person.id for person in sample_plan.people if not person.hidden)
    assert cli("cast", "add", "me", "--plan", "plan.json", "--person", subject_id).returncode == 0
    assert process_clip(cached_clip, everyone=True, keep=["me"])[0] == ONLY_SUBJECT
    store.remove_member("me")
    cli("cast", "add", "me", photos["green"])
    assert process_clip(cached_clip, everyone=True, keep=["me"])[0] == [False, False, False, True]


def test_version_1_cast_file_loads_and_a_newer_one_is_rejected(cached_clip):
    path = store.get_member_path("sample")
    path.parent.mkdir()
    shutil.copy(ROOT / "tests" / "stored" / "cast-1.json", path)
    assert process_clip(cached_clip, everyone=True, keep=["sample"])[0][0]
    path.write_text(path.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(BlurGuardError, match="version"):
        store.list_members()


def test_keep_correction_made_without_hide_does_not_override_hide(cached_clip, photos, tmp_path):
    plan = blurguard.analyze(cached_clip)
    for person in plan.people:
        plan.keep(person.id)
    plan.save(tmp_path / "plan.json")
    blurguard.render(plan)
    assert process_clip(cached_clip, hide=[photos["navy"]])[0] == [True, False, True, True]


def test_keep_correction_made_under_one_hide_does_not_override_another(cached_clip, photos):
    (result,) = blurguard.process(cached_clip, None, Settings(hide=[photos["navy"]]))
    plan = blurguard.Plan.load(result.plan)
    plan.keep(next(person.id for person in plan.people if not person.hidden))
    plan.save(result.plan)
    visibility, _ = process_clip(cached_clip, hide=[photos["subject"]])
    assert not visibility[0]


def test_naming_one_person_raises_no_other_probability(cached_clip, photos):
    def compute_probabilities(**settings):
        people = blurguard.analyze(cached_clip, Settings(**settings)).people
        return {person.tracks[0][0]: person.probability for person in people if not person.name}

    baseline, with_reference = compute_probabilities(), compute_probabilities(keep=[photos["navy"]])
    assert len(with_reference) == len(baseline) - 1
    assert all(probability <= baseline[key] for key, probability in with_reference.items())


def test_only_the_subject_is_grouped_with_the_subject_of_another_file(cached_clip, tmp_path):
    later_clip = run_ffmpeg("-ss", 3.6, "-i", SAMPLE, "-t", 0.5, tmp_path / "later.mp4")
    galleries, subjects = {}, set()
    for path in (cached_clip, later_clip):
        plan = blurguard.analyze(path)
        subjects |= {(path, person.id) for person in plan.people if not person.hidden}
        appearances = extract_appearances(open_media(path), plan.source, plan.people, Settings())
        galleries |= {(path, person.id): gallery for person, gallery in appearances}
    assert len(subjects) == 2 and subjects in map(set, group_people(galleries, Settings()))
