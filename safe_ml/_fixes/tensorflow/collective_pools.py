"""The lifetime of ``CollectiveAllReduce``'s thread pools, for the patch and the subclasses alike."""

from __future__ import annotations

import gc
import inspect
import traceback
import weakref
from multiprocessing.pool import ThreadPool
from typing import Any, Callable

ALL_REDUCE = "_all_reduce_per_replica_values"


def _opens_a_pool(method: Any) -> bool:
    return method is not None and "ThreadPool" in inspect.unwrap(method).__code__.co_names


def keeps_a_pool(reducer_class: Any) -> bool:
    return _opens_a_pool(reducer_class.__init__)


def opens_a_pool_per_call(reducer_class: Any) -> bool:
    return _opens_a_pool(getattr(reducer_class, ALL_REDUCE, None))


def adopt(reducer: Any) -> None:
    """Close the reducer's pool when the reducer is collected, or at exit while pipes are still open."""
    pool = vars(reducer).get("_pool")
    if pool is not None:
        weakref.finalize(reducer, pool.close)


def construct_and_adopt(construct: Callable[..., None], reducer: Any, *args: Any, **kwargs: Any) -> None:
    construct(reducer, *args, **kwargs)
    adopt(reducer)


def adopt_existing(reducer_class: type) -> None:
    for candidate in gc.get_referrers(reducer_class):
        if issubclass(type(candidate), reducer_class):
            adopt(candidate)


def close_pool_on_failure(all_reduce: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return all_reduce(*args, **kwargs)
    except BaseException as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            pool = frame.f_locals.get("pool") if frame.f_code.co_name == ALL_REDUCE else None
            if isinstance(pool, ThreadPool):
                pool.close()
        raise
