"""The library's exceptions, and one-line descriptions of errors."""

# Fragments of the out-of-memory messages of OpenCV, onnxruntime, C++ and `threading`.
OUT_OF_MEMORY_MESSAGES = (
    "Insufficient memory",
    "Failed to allocate",
    "bad_alloc",
    "can't start new thread",
)


class BlurGuardError(Exception):
    """The base of every error that a user can act on. Its one-line message names the cause."""


class UsageError(BlurGuardError, ValueError):
    """The arguments are invalid. No file was modified."""


class MediaError(BlurGuardError):
    """A video or image cannot be read, or cannot be written faithfully."""


class PlanError(BlurGuardError):
    """A plan is invalid, has a newer format version, or belongs to another source."""


class OutputError(BlurGuardError):
    """A write failed, or would destroy an existing file."""


class SetupError(BlurGuardError):
    """A model, library or device is missing."""


class WorkerError(BlurGuardError):
    """A worker process has died."""


class Cancelled(BaseException):
    """Unwinds cancelled work. It is not an `Exception`, so that failure handlers let it pass."""


def describe_cause(error: BaseException) -> str:
    """Return the message of `error` on one line, without the path that the OS or FFmpeg adds."""
    return " ".join(str(getattr(error, "strerror", None) or error).split())


def describe_failure(error: Exception) -> str:
    """Return a one-line message for the user about any `error`, expected or not."""
    cause = describe_cause(error)
    if isinstance(error, BlurGuardError):
        return cause
    if isinstance(error, MemoryError) or any(text in cause for text in OUT_OF_MEMORY_MESSAGES):
        return "ran out of memory: close other programs, or try --jobs 1"
    return cause if isinstance(error, OSError) else f"unexpected {type(error).__name__}: {cause}"


def describe_import_error(error: ImportError) -> str:
    """Return a one-line message that says what to install to fix `error`."""
    if any(library in str(error) for library in ("libGL", "libgthread", "libglib")):
        return "OpenCV needs two system libraries: apt-get install libgl1 libglib2.0-0"
    if error.name in ("torch", "sklearn"):
        return 'this command needs the train extra: pip install ".[train]" in the checkout'
    return f"the installation is incomplete: {error}"
