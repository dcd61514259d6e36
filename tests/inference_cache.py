"""Shares the results of the two costliest networks between tests and between xdist workers.

Both are pure functions of their input, and many tests analyze the same frames. Everything around
them still runs in every test.
"""

import hashlib
import pickle
import tempfile
from functools import cache, wraps
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from blurguard.features.dinov2 import Dinov2Encoder


def cache_on_disk(function, directory):
    """Return `function` of arrays and numbers, with its results stored in `directory`."""

    @wraps(function)
    def call_with_cache(*arguments):
        digest = hashlib.sha256(function.__name__.encode())
        for array in map(np.ascontiguousarray, arguments):
            digest.update(f"{array.shape}{array.dtype}".encode())
            digest.update(array)
        path = directory / digest.hexdigest()
        if path.exists():
            return pickle.loads(path.read_bytes())
        result = function(*arguments)
        with tempfile.NamedTemporaryFile(dir=directory, delete=False) as partial_file:
            pickle.dump(result, partial_file)
        Path(partial_file.name).replace(path)
        return result

    return call_with_cache


def patch_inference_cache(monkeypatch, directory):
    """Cache the results of DINOv2 and of `yuface`'s YuNet in `directory`.

    A `Dinov2Encoder` that a test constructs itself is not cached.
    """

    @cache
    def load_cached_encoder(model_directory, device):
        encoder = Dinov2Encoder(model_directory, device)
        encoder.pool_regions = cache_on_disk(encoder.pool_regions, directory)
        return encoder

    monkeypatch.setattr("blurguard.features.dinov2._load", load_cached_encoder)
    if find_spec("yuface"):
        import yuface

        monkeypatch.setattr(yuface, "detect", cache_on_disk(yuface.detect, directory))
