"""What a render takes from the correction store, and what it records there once it succeeds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from blurguard.errors import PlanError
from blurguard.pipeline.saved_options import (
    apply_saved_options,
    list_saved_option_notices,
    merge_rendered_options,
    omit_weaker_options,
)
from blurguard.plan.corrections import (
    Correction,
    CorrectionStore,
    edit_store,
    read_store,
)
from blurguard.plan.plan import Plan
from blurguard.settings import Settings
from blurguard.utils.directories import compute_key

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decisions:
    """Who is hidden and how, according to a plan and the correction store at one time."""

    plan: Plan  # with all corrections applied
    settings: Settings  # with the saved options applied
    requested_settings: Settings
    store: CorrectionStore  # at that time, with the manual edits in plan files

    @property
    def notices(self) -> list[str]:
        return list_saved_option_notices(self.requested_settings, self.settings)


class StaleDecisions(PlanError):
    """The correction store changed during a render. `decisions` are the current ones."""

    def __init__(self, message: str, decisions: Decisions) -> None:
        super().__init__(message)
        self.decisions = decisions


def resolve_decisions(plan: Plan, source: Path, settings: Settings) -> Decisions:
    """Return the decisions for rendering `plan`, whose source is at `source`. It writes nothing."""
    resolved_plan, store = plan.resolve(source), read_store(plan.source.sha256)
    resolved_plan.add_file_edits(store)
    return Decisions(resolved_plan, apply_saved_options(settings, store.look), settings, store)


@contextmanager
def commit_decisions(decisions: Decisions) -> Iterator[None]:
    """Hold the store's lock while the block publishes an output that has `decisions`.

    Raises `PlanError` before the block if they are no longer current, as `StaleDecisions` if the
    current ones are known. Unless the block raises, this records the manual edits in plan files,
    the plan's unsaved hides and regions, and the render options.
    """
    plan, previous_options = decisions.plan, decisions.store.look
    with edit_store(plan.source.sha256) as store:
        plan.add_file_edits(store)
        _check_current(decisions, store)
        yield
        stored_ids = {correction.id for correction in store.corrections}
        store.add(
            _preserve_cover(correction, plan, store)
            for correction in plan.unsaved_corrections
            if correction.is_hide and correction.id not in stored_ids
        )
        store.look = merge_rendered_options(store.look, previous_options, decisions.settings)


def _check_current(decisions: Decisions, store: CorrectionStore) -> None:
    plan, previous_store = decisions.plan, decisions.store
    assert plan.stamp
    stored_ids = {correction.id for correction in store.corrections}
    if any(not (entry.is_hide or entry.id in stored_ids) for entry in previous_store.corrections):
        # A correction cannot be taken out of a plan that has applied it.
        raise PlanError("a correction was undone during the render: run the command again")
    if stored_ids <= plan.stamp.corrections.keys() and store.look == previous_store.look:
        return
    settings = omit_weaker_options(decisions.requested_settings, previous_store.look, store.look)
    current = resolve_decisions(plan, Path(plan.source.path), settings)
    if (current.plan.people, current.settings) != (plan.people, decisions.settings):
        logger.info("%s: its corrections or options changed during the render", plan.source.path)
        message = "the corrections changed during the render: run the command again"
        raise StaleDecisions(message, current)


def _preserve_cover(hide: Correction, plan: Plan, store: CorrectionStore) -> Correction:
    """Return `hide`, from `plan`, with no `cover` that shows more than `store` does."""
    assert hide.person and plan.stamp
    person_ids = plan.stamp.corrections
    covers = [
        correction.person.cover
        for correction in store.corrections
        if correction.person and person_ids.get(correction.id) == person_ids.get(hide.id)
    ]
    stored_cover = covers[-1] if covers else None
    if hide.person.cover in ("body", stored_cover):
        return hide
    # Another id and an earlier time, so that saving the plan later still records `hide` itself.
    person = hide.person.model_copy(update={"cover": stored_cover})
    return Correction(id=compute_key(hide.id), at=hide.at - 1, person=person, under=hide.under)
