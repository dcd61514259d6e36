"""Tuning the allocator, the garbage collector and BLAS threads. This module imports no numpy."""

import atexit
import ctypes
import gc
import os
import sys
from functools import cache

# The matrices are tiny, and idle BLAS threads spin on the cores that the encoder needs.
SINGLE_BLAS_THREAD_ENV = {"OPENBLAS_NUM_THREADS": "1"}


def configure_process() -> None:
    """Tune a CLI or worker process, before numpy loads. Never call this in a host application."""
    os.environ.update({**SINGLE_BLAS_THREAD_ENV, **os.environ})
    gc.set_threshold(50_000)  # importing the libraries would trigger hundreds of collections
    atexit.register(gc.freeze)  # and interpreter shutdown one more


@cache
def raise_mmap_threshold() -> None:
    """Make glibc reuse freed frame buffers, instead of unmapping each and page-faulting the next.

    Its dynamic mmap threshold rises to the size of the largest freed block under 32 MB.
    """
    bytes(31 << 20)


def release_freed_memory() -> None:
    """Return free heap memory to the system, between stages.

    glibc retains what one stage's threads freed, and the next stage's threads seldom reuse it.
    """
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
