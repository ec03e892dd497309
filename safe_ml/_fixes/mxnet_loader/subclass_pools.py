"""Tells a ``multiprocessing.Pool`` that a DataLoader makes for itself from everybody else's."""

from __future__ import annotations

import inspect
import multiprocessing.pool
import sys
from types import CodeType, FrameType, FunctionType
from typing import Any, Callable

from safe_ml._core.imports import resolve
from safe_ml._fixes.mxnet_loader import FIX

# Modules whose frames lie between the call of Pool() and the search for its caller.
_POOL_MAKERS = ("multiprocessing.", "safe_ml._core.", __name__)


def construct_pool(base: type, original: Callable[..., None], pool: Any, *args: Any, **kwargs: Any) -> None:
    """Stands in for ``Pool.__init__``. `base` is DataLoader."""
    if type(pool) is multiprocessing.pool.Pool:
        with FIX.report.bookkeeping():
            loader = _calling_loader(base)
            # Imported late, because it needs all of MXNet.
            if loader is not None and resolve(".supervised_pool:take_over", __package__)(
                loader, original, pool, *args, **kwargs
            ):
                return
    original(pool, *args, **kwargs)


def _calling_loader(base: type) -> Any:
    """The loader whose method is making a pool, by itself or through plain functions, or None.

    The search ends at any other object's method, such as a dataset's, because the pool is that object's.
    """
    methods = _methods_of_subclasses(base)
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code in methods:
            # Reading a frame's locals keeps them alive, so it is done to no other frame.
            for value in list(frame.f_locals.values()):
                if issubclass(type(value), base):
                    return value
        elif not (str(frame.f_globals.get("__name__")).startswith(_POOL_MAKERS) or _is_plain_function(frame)):
            break
        frame = frame.f_back
    return None


def _is_plain_function(frame: FrameType) -> bool:
    function = frame.f_globals.get(frame.f_code.co_name)
    return type(function) is FunctionType and function.__code__ is frame.f_code


def _methods_of_subclasses(base: type) -> set[CodeType]:
    """The code of the subclasses' methods, mixins included, and of the functions defined inside those.

    Of `base` only the constructor counts, since its other methods run the user's functions.
    """
    subclasses: list[type] = type.__subclasses__(base)
    for each in subclasses:
        subclasses.extend(type.__subclasses__(each))
    classes = {ancestor for each in subclasses for ancestor in each.__mro__} - set(base.__mro__)
    members = [vars(base)["__init__"], *(member for each in classes for member in vars(each).values())]
    codes = [function.__code__ for function in map(_function_of, members) if type(function) is FunctionType]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(codes)


def _function_of(member: Any) -> Any:
    if type(member) is property:
        member = member.fget
    elif type(member) in (staticmethod, classmethod):
        member = member.__func__
    return inspect.unwrap(member) if type(member) is FunctionType else None
