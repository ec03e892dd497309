"""Strategies that look after their own thread pools, with nothing global patched."""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Any, TypeVar

import tensorflow as tf
from tensorflow.python.distribute.cross_device_ops import CollectiveAllReduce

from safe_ml._fixes.strategy_pools import collective_pools

if TYPE_CHECKING:
    from tensorflow.distribute import MirroredStrategy, MultiWorkerMirroredStrategy
else:
    MirroredStrategy = tf.distribute.MirroredStrategy
    MultiWorkerMirroredStrategy = (
        getattr(tf.distribute, "MultiWorkerMirroredStrategy", None)
        or tf.distribute.experimental.MultiWorkerMirroredStrategy
    )

_Self = TypeVar("_Self", bound="_Closing")


def _reducers(strategy: Any) -> list[Any]:
    return [part for part in vars(strategy.extended).values() if isinstance(part, CollectiveAllReduce)]


def _guard(strategy: Any) -> None:
    for reducer in _reducers(strategy):
        collective_pools.guard(reducer)


def _then_guard(method: Any) -> Any:
    """Extend a method that makes reducers, keeping its signature and docstring."""

    @functools.wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        _guard(self)
        return result

    guarded.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    return guarded


class _Closing:
    def close(self) -> None:
        """End the strategy's threads. Calling it again, or using the strategy afterwards, is safe."""
        for reducer in _reducers(self):
            collective_pools.close(reducer)
        extended = self.extended  # type: ignore[attr-defined]
        if getattr(extended, "_check_health_thread", None):
            # TensorFlow's own stop joins the thread, which sleeps for 30 s at a time.
            extended._check_health_thread_should_stop.set()
            extended._check_health_thread = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self: _Self, memo: dict[int, object]) -> _Self:
        copy: _Self = super().__deepcopy__(memo)  # type: ignore[misc]
        _guard(copy)
        return copy


class SafeMirroredStrategy(_Closing, MirroredStrategy):  # type: ignore[misc]
    """``tf.distribute.MirroredStrategy``, with `close()` and ``with``, whose pools never outlive it.

    ``with strategy:`` closes it at the end of the block. It does not enter ``strategy.scope()``.
    """

    __init__ = _then_guard(MirroredStrategy.__init__)
    configure = _then_guard(MirroredStrategy.configure)


class SafeMultiWorkerMirroredStrategy(_Closing, MultiWorkerMirroredStrategy):  # type: ignore[misc]
    """``tf.distribute.MultiWorkerMirroredStrategy``, with `close()` and ``with``.

    Its pools never outlive it. Closing also stops its checks on the health of its peers.
    """

    __init__ = _then_guard(MultiWorkerMirroredStrategy.__init__)
    configure = _then_guard(MultiWorkerMirroredStrategy.configure)


# TensorFlow compares this name to decide whether every worker takes part in saving.
SafeMultiWorkerMirroredStrategy.__name__ = MultiWorkerMirroredStrategy.__name__
