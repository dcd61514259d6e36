"""onnxruntime sessions: opening them, caching built graphs, and GPU use with a CPU fallback."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from blurguard.errors import OutputError, SetupError, describe_cause
from blurguard.settings import Device
from blurguard.utils.checksums import get_checksum_path, matches_checksum, save_checksum
from blurguard.utils.directories import get_cache_directory
from blurguard.utils.filesystem import write_atomically
from blurguard.utils.geometry import Array

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this on import, or else reports usage

logger = logging.getLogger(__name__)

PROVIDERS = {
    "cuda": "CUDAExecutionProvider",
    "directml": "DmlExecutionProvider",
    "coreml": "CoreMLExecutionProvider",
    "cpu": "CPUExecutionProvider",
}
# By default CUDA benchmarks every convolution algorithm, and rounds to TF32's 10-bit mantissa.
PROVIDER_OPTIONS = {"cuda": {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}}
LOG_SEVERITY_FATAL = 4
MAX_GPU_SESSIONS = 6  # per graph
MAX_CAUSE_CHARACTERS = 160  # onnxruntime's messages can fill pages
PRINTING_MODULES = ("onnxruntime", "onnxruntime.capi.onnxruntime_inference_collection")

_device_failures: dict[str, str] = {}  # the cause, for each device that "auto" has abandoned
_gpu_startup_lock = Lock()


def _import_onnxruntime() -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # the DirectML build ignores ORT_DISABLE_TELEMETRY
    return onnxruntime


def list_available_devices() -> list[str]:
    """Return the devices whose execution provider is installed, in order of preference."""
    installed = _import_onnxruntime().get_available_providers()
    return [device for device, provider in PROVIDERS.items() if provider in installed]


def select_accelerator(device: Device) -> str | None:
    """Return the accelerator to use for the requested `device`, or None for the CPU."""
    available = list_available_devices()
    if device not in ("auto", *available):
        raise SetupError(f"this onnxruntime has no {device} provider: see docs/speed.md")
    if device == "auto":
        # Core ML is in every Mac wheel, and has not been shown to be faster than the CPU.
        excluded = ("coreml", "cpu", *_device_failures)
        return next((name for name in available if name not in excluded), None)
    return None if device == "cpu" else device


def get_fallback_notices(device: Device) -> list[str]:
    """Return a notice for each accelerator that has failed, if `device` is "auto"."""
    failures = _device_failures.items() if device == "auto" else ()
    return [f"{name} failed, so the processor was used: {cause}" for name, cause in failures]


def open_session(model: bytes | Path, device: str = "cpu") -> Any:
    """Return an `InferenceSession` on `device` for `model`, an ONNX file or its content.

    The session is single-threaded, because callers run several inferences concurrently.
    """
    onnxruntime = _import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = LOG_SEVERITY_FATAL
    options.enable_mem_pattern = False  # input sizes vary, and DirectML forbids it
    # Passed as bytes, because native loaders on Windows can reject a non-ASCII path.
    content = model.read_bytes() if isinstance(model, Path) else model
    providers = [(PROVIDERS[device], PROVIDER_OPTIONS.get(device, {}))]
    try:
        session = onnxruntime.InferenceSession(content, options, providers, enable_fallback=0)
    except Exception as error:  # onnxruntime's errors have no common base class
        name = model if isinstance(model, Path) else "a model"
        raise SetupError(f"{name} cannot be loaded: {describe_cause(error)}") from error
    # onnxruntime 1.21 ignores `enable_fallback`: it may have fallen back to the CPU already, and
    # would do so in `run` too, which hides the failure from the caller.
    session.disable_fallback()
    if PROVIDERS[device] not in session.get_providers():
        raise SetupError("its drivers or libraries did not load")  # the caller names the device
    return session


class CachedGraph(NamedTuple):
    """An ONNX graph built from third-party weights, and cached because importing onnx is slow."""

    file_name: str  # in the cache directory; change its version number whenever `build` changes
    build: Callable[[], bytes]

    @property
    def path(self) -> Path:
        return get_cache_directory() / self.file_name

    @property
    def is_cached(self) -> bool:
        """Whether the graph and a checksum are stored. Only `open` compares them."""
        return self.path.is_file() and get_checksum_path(self.path).is_file()

    def open(self, device: str = "cpu") -> Any:
        """Return a session on `device`, first building the graph if it is missing or damaged."""
        # On a GPU, a load failure is more likely the driver's fault than the file's.
        rebuild_errors = (OSError, SetupError) if device == "cpu" else (OSError,)
        try:
            session = open_session(self._read_verified(), device)
        except rebuild_errors as error:
            logger.info("building the graph %s: %s", self.path, describe_cause(error))
        else:
            logger.info("running the cached graph %s on %s", self.path, device)
            return session
        content = self.build()
        try:
            with write_atomically(self.path) as partial_path:
                partial_path.write_bytes(content)
            save_checksum(self.path, content)
        except OutputError as error:
            logger.info("the graph is not cached: %s", error)
        logger.info("running the new graph %s on %s", self.file_name, device)
        return open_session(content, device)

    def _read_verified(self) -> bytes:
        """Return the stored graph. Raises `OSError` if it is missing or damaged."""
        content = self.path.read_bytes()
        if not matches_checksum(self.path, content):
            # So that `is_cached` is False, should the weights for a new build be missing.
            get_checksum_path(self.path).unlink(missing_ok=True)
            raise OSError("it does not match its checksum")
        return content


class GpuSessionPool:
    """One GPU session per input shape, because a GPU re-plans whenever the shape changes.

    `get_graph` returns the graph, or None if it is unavailable. If `device` is "auto", the first
    failure disables the accelerator; a named device raises `SetupError`. The pool is truthy while
    it has an accelerator.
    """

    def __init__(self, get_graph: Callable[[], CachedGraph | None], device: Device) -> None:
        self._get_graph = get_graph
        self._device = device
        self._accelerator = select_accelerator(device)
        self._sessions: dict[tuple[int, ...], Any] = {}
        self._lock = Lock()  # DirectML does not accept concurrent calls

    def __bool__(self) -> bool:
        return self._accelerator is not None

    def run(self, image: Array) -> list[Array] | None:
        """Return the outputs for the input tensor `image`, or None if the CPU must compute them."""
        with self._lock:
            if not (accelerator := self._accelerator):
                return None
            try:
                session = self._get_session(image.shape, accelerator)
                return list(session.run(None, {"picture": image})) if session else None
            except Exception as error:  # onnxruntime's errors have no common base class
                cause = describe_cause(error)[:MAX_CAUSE_CHARACTERS]
                if self._device != "auto":
                    raise SetupError(f"{accelerator} failed: {cause}") from error
                logger.info("%s failed, falling back to the CPU: %s", accelerator, cause)
                _device_failures[accelerator] = cause
                self._accelerator = None
                self._sessions.clear()
                return None

    def _get_session(self, shape: tuple[int, ...], accelerator: str) -> Any:
        if shape not in self._sessions:
            if len(self._sessions) >= MAX_GPU_SESSIONS:
                del self._sessions[next(iter(self._sessions))]
            graph = self._get_graph()
            with _log_onnxruntime_prints():
                _initialize_accelerator(accelerator)
                self._sessions[shape] = graph and graph.open(accelerator)
        return self._sessions[shape]


@contextmanager
def _log_onnxruntime_prints() -> Iterator[None]:
    """Log the advice that onnxruntime prints to stdout while a GPU starts up.

    `print` is shadowed in its modules alone. Replacing `sys.stdout` would affect every thread.
    """

    def log_print(*values: object, **_options: object) -> None:
        logger.info("onnxruntime: %s", " ".join(map(str, values)))

    namespaces = [vars(sys.modules[name]) for name in PRINTING_MODULES if name in sys.modules]
    with _gpu_startup_lock:
        try:
            for namespace in namespaces:
                namespace["print"] = log_print
            yield
        finally:
            for namespace in namespaces:
                namespace.pop("print", None)


@cache
def _initialize_accelerator(accelerator: str) -> None:
    onnxruntime = _import_onnxruntime()
    onnxruntime.set_default_logger_severity(LOG_SEVERITY_FATAL)
    if accelerator == "cuda":
        onnxruntime.preload_dlls()  # NVIDIA's wheels are not on the library path
