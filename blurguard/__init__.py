"""BlurGuard keeps the people you meant to film and hides the passers-by."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from blurguard.batch.runner import process as process
    from blurguard.errors import BlurGuardError as BlurGuardError
    from blurguard.pipeline.analyze import analyze as analyze
    from blurguard.pipeline.export import export as export
    from blurguard.pipeline.render import render as render
    from blurguard.pipeline.result import Result as Result
    from blurguard.pipeline.stored_plans import forget as forget
    from blurguard.pipeline.verify import verify as verify
    from blurguard.plan.plan import Plan as Plan
    from blurguard.progress import Progress as Progress
    from blurguard.settings import Settings as Settings

# Imported on first access, so that `import blurguard` and `blurguard --help` load no video library.
_EXPORT_MODULES = {
    "BlurGuardError": "errors",
    "Plan": "plan.plan",
    "Progress": "progress",
    "Result": "pipeline.result",
    "Settings": "settings",
    "analyze": "pipeline.analyze",
    "export": "pipeline.export",
    "forget": "pipeline.stored_plans",
    "process": "batch.runner",
    "render": "pipeline.render",
    "verify": "pipeline.verify",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'blurguard' has no attribute {name!r}")
    return getattr(import_module(f"blurguard.{_EXPORT_MODULES[name]}"), name)
