"""Checking the arguments of the public functions against their type annotations."""

import inspect
import os
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from types import NoneType, UnionType
from typing import ParamSpec, TypeVar, Union, get_args, get_origin

from blurguard.errors import UsageError

Parameters = ParamSpec("Parameters")
ReturnT = TypeVar("ReturnT")

TYPE_NAMES = {
    NoneType: "None",
    str: "a path",
    os.PathLike: "a path",
    Sequence: "a list of paths",
    Callable: "a function",
}


def check_argument_types(function: Callable[Parameters, ReturnT]) -> Callable[Parameters, ReturnT]:
    """Return `function`, wrapped to call `check_type` on each argument with an annotation."""
    signature = inspect.signature(function)

    @wraps(function)
    def call_checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> ReturnT:
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            if name in function.__annotations__:
                check_type(name, value, function.__annotations__[name])
        return function(*args, **kwargs)

    return call_checked


def check_type(name: str, value: object, annotation: object) -> None:
    """Raise `UsageError` unless `value`, of the parameter `name`, has the type `annotation`.

    A `str` is a path. A `Sequence` may be any iterable, but only a sequence's items are checked.
    """
    is_union = get_origin(annotation) in (Union, UnionType)
    members = get_args(annotation) if is_union else (annotation,)
    classes = {get_origin(member) or member: member for member in members}
    for cls, member in classes.items():
        if isinstance(value, Iterable if cls is Sequence else cls):
            if cls is Sequence and isinstance(value, Sequence):
                for item in value:
                    check_type(f"each item of {name}", item, get_args(member)[0])
            return
    names = dict.fromkeys(TYPE_NAMES.get(cls, f"a {cls.__name__}") for cls in classes)
    raise UsageError(f"{name} must be {' or '.join(names)}, not {type(value).__name__}")
