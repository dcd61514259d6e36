"""After any sequence of user actions, an output hides all that the user last decided to hide."""

import os
import shutil
import tempfile
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from scripted_analysis import (
    edit_verdict_in_file,
    get_face_index,
    list_faces,
    list_frame_indexes,
    patch_analysis,
    patch_encoder,
    read_output_summary,
    sample_random_people,
    write_video,
)

import blurguard
from blurguard import Plan, Settings
from blurguard.errors import OutputError
from blurguard.pipeline.decisions import resolve_decisions
from blurguard.pipeline.outputs import Job
from blurguard.pipeline.stored_plans import analyze_to_file
from blurguard.plan.corrections import read_store
from blurguard.plan.storage import read_plan
from blurguard.progress import discard_progress
from blurguard.review.editor import PlanEditor
from blurguard.review.output import ReviewOutput

indexes = st.integers(0, 100)
verdicts = st.sampled_from(["hide", "keep"])
covers = st.sampled_from(["body", "head"])


class Decision(NamedTuple):
    sequence_number: int
    verdict: str
    path: Path | None  # of the plan file into which it was typed


def select_item(items, index):
    return items[index % len(items)]


def merge_decisions(first, second):
    """Return the newest decision for each (face, frame) in `first` or `second`."""
    return first | {key: max(value, first.get(key, value)) for key, value in second.items()}


def run_all(actions):
    while actions:
        actions.pop()()


def fail_encoding():
    raise OutputError("simulated failure")


class UserActionMachine(RuleBasedStateMachine):
    @initialize(seed=st.integers(0, 2**16))
    def create_project(self, seed):
        self.root = Path(tempfile.mkdtemp()).resolve()
        self.directory = self.root / "project"
        self.directory.mkdir()
        self.output = self.root / "out.mp4"
        self.monkeypatch = pytest.MonkeyPatch()
        self.monkeypatch.setenv("BLURGUARD_HOME", str(self.root / "home"))
        self.rng = np.random.default_rng(seed)
        self.counter = count(1)
        self.analysis_actions = []  # run during the next analysis
        self.encoding_actions = []  # run during the next encoding
        patch_analysis(self.monkeypatch, self.simulate_analysis)
        self.monkeypatch.setattr("os.fsync", lambda descriptor: None)
        patch_encoder(self.monkeypatch, lambda: run_all(self.encoding_actions))
        self.video = write_video(self.directory / "clip.mp4")
        self.plan_paths = []
        self.memory_plans = []  # each with its unsaved decisions
        self.decisions = {}  # by (face, frame)
        self.region_x1 = set()
        self.saved_cover = "head"
        self.unread_edits = set()  # (path, person id)
        self.untracked_paths = set()
        self.analyze_to_new_file(everyone=False)
        self.analyze_in_python()

    def teardown(self):
        if hasattr(self, "monkeypatch"):
            self.monkeypatch.undo()
            shutil.rmtree(self.root)

    def simulate_analysis(self):
        run_all(self.analysis_actions)
        return sample_random_people(self.rng)

    def make_plan_path(self):
        return self.directory / f"{next(self.counter)}.json"

    def make_decisions(self, plan, person, verdict, path=None):
        decision = Decision(next(self.counter), verdict, path)
        frames = list_frame_indexes(plan, person)
        return {(get_face_index(person), frame): decision for frame in frames}

    def mark_as_read(self, path):
        self.untracked_paths.discard(path)
        self.unread_edits = {edit for edit in self.unread_edits if edit[0] != path}

    def rename_paths(self, rename):
        self.plan_paths = list(map(rename, self.plan_paths))
        self.untracked_paths = set(map(rename, self.untracked_paths))
        self.unread_edits = {(rename(path), person_id) for path, person_id in self.unread_edits}
        for key, decision in self.decisions.items():
            self.decisions[key] = decision._replace(path=decision.path and rename(decision.path))

    def assert_hides_apply(self, output, unsaved_decisions=None, cover=None):
        summary = read_output_summary(output)
        decisions = merge_decisions(self.decisions, unsaved_decisions or {})
        for (face, frame), (_, verdict, path) in decisions.items():
            # An edit in a renamed file cannot be found until a command names the file again.
            if verdict == "hide" and path not in self.untracked_paths:
                assert frame not in summary.visible_frames[face], f"face {face}, frame {frame}"
        assert set(summary.region_x1) == self.region_x1
        assert summary.cover == (cover or self.saved_cover)

    def render(self, plan):
        original_json = plan.to_json()
        try:
            return blurguard.render(plan, self.output, src=self.video).output
        finally:
            assert plan.to_json() == original_json

    def open_editor(self, path=None):
        editor = PlanEditor(Job(self.video, self.root / "reviewed.mp4"), Settings(), path)
        editor.load(discard_progress)
        self.mark_as_read(editor.plan_path)
        return editor

    def list_keep_ids(self, plan):
        """Return the corrections that show more, in the store or typed into a plan file."""
        store = resolve_decisions(plan, self.video, Settings()).store
        return {correction.id for correction in store.corrections if not correction.is_hide}

    @rule(everyone=st.booleans())
    def analyze_to_new_file(self, everyone):
        path = self.make_plan_path()
        analyze_to_file(path, self.video, Settings(everyone=everyone), None)
        self.plan_paths.append(path)

    @rule(file_index=indexes, overwrite=st.booleans())
    def analyze_to_existing_file(self, file_index, overwrite):
        path = select_item(self.plan_paths, file_index)
        analyze_to_file(path, self.video, Settings(overwrite=overwrite), None)
        self.mark_as_read(path)

    @rule()
    def analyze_in_python(self):
        self.memory_plans.append((blurguard.analyze(self.video), {}))

    @rule(file_index=indexes, person_index=indexes, during_analysis=st.booleans())
    def toggle_verdict_in_file(self, file_index, person_index, during_analysis):
        def toggle_verdict():
            path = select_item(self.plan_paths, file_index)
            plan = read_plan(path).content
            person = select_item(list_faces(plan), person_index)
            if (path, person.id) not in self.unread_edits:  # a second toggle is undetectable
                verdict = "keep" if person.hidden else "hide"
                edit_verdict_in_file(path, person.id, verdict)
                self.decisions |= self.make_decisions(plan, person, verdict, path)
                self.unread_edits.add((path, person.id))

        if during_analysis:
            self.analysis_actions.append(toggle_verdict)
        else:
            toggle_verdict()

    @precondition(lambda self: not self.analysis_actions)
    @rule(file_index=indexes, typo=st.sampled_from(['"verdict"::', '"verdikt":']))
    def run_with_typo(self, file_index, typo):
        path = select_item(self.plan_paths, file_index)
        if path not in self.untracked_paths:
            text, status = path.read_text(), path.stat()
            path.write_text(text.replace('"verdict":', typo, 1))
            (result,) = blurguard.process(self.video, self.output)
            line_number = text.count("\n", 0, text.index('"verdict":')) + 1
            assert f"{path} is not a valid plan: line {line_number}" in result.error
            path.write_text(text)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    @rule(file_index=indexes, copy=st.booleans())
    def move_plan_file(self, file_index, copy):
        old_path, new_path = select_item(self.plan_paths, file_index), self.make_plan_path()
        if copy:
            shutil.copy(old_path, new_path)
            self.plan_paths.append(new_path)
            self.unread_edits |= {
                (new_path, person_id) for path, person_id in self.unread_edits if path == old_path
            }
        else:
            old_path.rename(new_path)
            self.rename_paths(lambda path: new_path if path == old_path else path)
        self.untracked_paths.add(new_path)

    @rule()
    def move_video(self):
        self.video = self.video.rename(self.make_plan_path().with_suffix(".mp4"))

    @rule()
    def move_directory(self):
        old_directory, self.directory = self.directory, self.root / str(next(self.counter)) / "new"
        self.directory.parent.mkdir()
        old_directory.rename(self.directory)
        self.video = self.directory / self.video.name
        self.rename_paths(
            lambda path: self.directory / path.name if path.parent == old_directory else path
        )

    @rule(
        file_index=st.none() | indexes, person_index=indexes, verdict=verdicts, undo=st.booleans()
    )
    def review(self, file_index, person_index, verdict, undo):
        path = None if file_index is None else select_item(self.plan_paths, file_index)
        editor = self.open_editor(path)
        person = select_item(list_faces(editor.refresh().plan), person_index)
        undo_edit = editor.edit(lambda plan: getattr(plan, verdict)(person.id))
        if undo:
            undo_edit()
        else:
            self.decisions |= self.make_decisions(editor.refresh().plan, person, verdict)
        ReviewOutput(editor).render(None)
        self.assert_hides_apply(editor.job.output)

    @rule(cover=covers)
    def choose_cover_on_page(self, cover):
        self.open_editor().set_render_options(None, cover, None)
        self.saved_cover = cover

    @rule(
        plan_index=indexes,
        person_index=indexes,
        verdict=verdicts,
        action=st.sampled_from(["render", "fail", "save"]),
    )
    def edit_and_render_in_python(self, plan_index, person_index, verdict, action):
        """Without "save", a keep makes a private variant."""
        plan, unsaved_decisions = select_item(self.memory_plans, plan_index)
        person = select_item(list_faces(plan), person_index)
        keep_ids, store = self.list_keep_ids(plan), read_store(plan.source.sha256)
        getattr(plan, verdict)(person.id)
        unsaved_decisions |= self.make_decisions(plan, person, verdict)
        if action == "fail":
            self.output.unlink(missing_ok=True)
            self.encoding_actions.append(fail_encoding)
            with pytest.raises(OutputError, match="simulated"):
                self.render(plan)
            assert read_store(plan.source.sha256) == store
            return
        if action == "save":
            self.plan_paths.append(self.make_plan_path())
            plan.save(self.plan_paths[-1])
            self.decisions = merge_decisions(self.decisions, unsaved_decisions)
        self.assert_hides_apply(self.render(plan), unsaved_decisions)
        assert action == "save" or self.list_keep_ids(plan) == keep_ids
        hides = {key: value for key, value in unsaved_decisions.items() if value.verdict == "hide"}
        self.decisions = merge_decisions(self.decisions, hides)

    @rule(file_index=indexes, add_region=st.booleans())
    def render_plan_file(self, file_index, add_region):
        path = select_item(self.plan_paths, file_index)
        plan = Plan.load(path)
        if add_region:
            x1 = next(self.counter)
            plan.add_region((x1, 0, x1 + 1, 1))
            self.region_x1.add(x1)
        output = self.render(plan)
        self.mark_as_read(path)
        self.assert_hides_apply(output)

    @rule(file_index=indexes, person_index=indexes)
    def export_filtered_plan(self, file_index, person_index):
        path = select_item(self.plan_paths, file_index)
        sha256 = read_plan(path).content.source.sha256
        store, plan = read_store(sha256), Plan.load(path)
        plan.source.path = str(self.video)
        plan.people = [person := select_item(plan.people, person_index)]
        plan.keep(person.id)
        blurguard.export(plan, self.root / "tracks.csv", overwrite=True)
        assert read_store(sha256) == store

    @rule(reanalyze=st.booleans(), everyone=st.booleans(), cover=st.none() | covers)
    def run(self, reanalyze, everyone, cover):
        keep_above = 0.5 + next(self.counter) / 1000 if reanalyze else 0.5
        options = {"cover": cover} if cover else {}
        run_settings = Settings(everyone=everyone, keep_above=keep_above, **options)
        (result,) = blurguard.process(self.video, self.output, run_settings)
        assert result.ok, result.error
        if result.plan not in self.plan_paths:
            self.plan_paths.append(result.plan)
        self.mark_as_read(result.plan)
        self.assert_hides_apply(result.output, cover=cover)
        if cover == "body":
            self.saved_cover = cover

    @rule(person_index=indexes, cover=covers, publish=st.booleans())
    def overlap_runs(self, person_index, cover, publish):
        def correct_during_run():
            self.review(None, person_index, "hide", undo=False)
            self.choose_cover_on_page(cover)
            if publish:
                self.run(reanalyze=False, everyone=False, cover=None)

        self.output.unlink(missing_ok=True)
        self.encoding_actions.append(correct_during_run)
        (result,) = blurguard.process(self.video, self.output)
        assert result.ok or "superseded" in result.error
        self.assert_hides_apply(self.output)


TestUserActions = UserActionMachine.TestCase
TestUserActions.settings = settings(
    max_examples=25,
    stateful_step_count=30,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
