from itertools import count

import pytest
from scripted_analysis import (
    find_person,
    make_person,
    measure_visible_frames,
    patch_analysis,
    write_video,
)

import blurguard
from blurguard import Plan, Settings
from blurguard.pipeline.outputs import Job
from blurguard.pipeline.stored_plans import analyze_to_file
from blurguard.progress import discard_progress
from blurguard.review.editor import PlanEditor


class Project:
    """A video whose next analysis returns `people`: initially two subjects and a passer-by."""

    def __init__(self, directory, monkeypatch):
        self.directory = directory
        self.video = write_video(directory / "clip.mp4")
        self.people = [make_person(0, "keep"), make_person(1, "keep"), make_person(2, "hide")]
        self._run_counter = count(1)
        patch_analysis(monkeypatch, lambda: self.people)

    def analyze(self, name="plan.json", **settings):
        analyze_to_file(self.directory / name, self.video, Settings(**settings), None)
        return self.directory / name

    def run(self, reanalyze=True, **settings):
        """Return each face's visible frames. A new `keep_above` forces a new analysis."""
        keep_above = 0.5 + next(self._run_counter) / 100 if reanalyze else 0.5
        (self.result,) = blurguard.process(
            self.video, None, Settings(keep_above=keep_above, **settings)
        )
        assert self.result.ok, self.result.error
        return measure_visible_frames(self.video, self.result.output)

    def render(self, plan):
        plan = plan if isinstance(plan, Plan) else Plan.load(plan)
        return measure_visible_frames(self.video, blurguard.render(plan).output)

    def open_editor(self, path=None):
        editor = PlanEditor(Job(self.video, self.directory / "reviewed.mp4"), Settings(), path)
        editor.load(discard_progress)
        return editor

    def review(self, face, verdict, path=None):
        self.open_editor(path).edit(lambda plan: getattr(plan, verdict)(find_person(plan, face).id))


@pytest.fixture
def project(tmp_path, monkeypatch):
    return Project(tmp_path, monkeypatch)
