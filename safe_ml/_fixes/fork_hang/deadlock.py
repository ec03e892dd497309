"""Recognises a process that can never go on, from what Linux says of its threads.

A private futex can be woken only by another thread of the same process. If every thread waits on
one, and none has run between two looks, then only a timeout can move any of them. Two timed waits
are known to lead nowhere: tf.data's autotuner, and JAX's polling in ``block_until_ready``. So is one
sleep, that of tf.data's memory logger.
"""

from __future__ import annotations

import ctypes
import os
import re
import signal
import sys
import traceback
from types import FrameType
from typing import NamedTuple

_FUTEX_CALLS = {"x86_64": "202", "aarch64": "98", "ppc64le": "221"}
_CLOCK_NANOSLEEP_CALLS = {"x86_64": "230", "aarch64": "115", "ppc64le": "248"}
# kLogFrequencyS in tensorflow/core/data/tf_data_memory_logger.cc, as seconds and nanoseconds.
_LOGGER_SLEEP = [30, 0]
# From linux/futex.h: FUTEX_WAIT_PRIVATE and FUTEX_WAIT_BITSET_PRIVATE, on either clock.
_PRIVATE_WAITS = {0x80, 0x89, 0x180, 0x189}
_FRAMEWORKS = {"tensorflow": "TensorFlow", "tensorflow_core": "TensorFlow", "jax": "JAX", "jaxlib": "JAX"}
# Enough for the few frames between a framework's own code and its wait.
_WORDS_OF_STACK = 128
# Enough for the three frames of the logger's sleep.
_WORDS_OF_SLEEP = 32


class Wait(NamedTuple):
    stack_pointer: int
    is_timed: bool
    context_switches: list[str]
    """Empty for a timed wait, whose thread wakes now and then."""


class Stuck(NamedTuple):
    framework: str
    frame: FrameType


def futex_call() -> str | None:
    return _FUTEX_CALLS.get(os.uname().machine)


def first_thread_has_ended() -> bool:
    return "\nState:\tZ" in _read("status")


def private_waits(own_task: str) -> dict[str, Wait] | None:
    """Describe every other thread by its id, or return None unless all wait on private futexes."""
    waits = {}
    for task in set(os.listdir("/proc/self/task")) - {own_task}:
        try:
            # The call's number, its six arguments, the stack pointer and the program counter.
            call, *numbers = _read(f"task/{task}/syscall").split()
            switches = re.findall(r"ctxt_switches:\s(\d+)", _read(f"task/{task}/status"))
        except (FileNotFoundError, ProcessLookupError):  # It has just ended.
            return None
        if call == _CLOCK_NANOSLEEP_CALLS[os.uname().machine] and _is_memory_logger(numbers):
            continue
        if call != futex_call():
            return None
        _, operation, _, timeout, _, _, stack_pointer, _ = (int(each, 16) for each in numbers)
        if operation & 0xFFFFFFFF not in _PRIVATE_WAITS or not switches:
            return None
        waits[task] = Wait(stack_pointer, bool(timeout), [] if timeout else switches)
    return waits


def find_stuck(waits: dict[str, Wait], first_thread: int) -> Stuck | None:
    """Find the thread that waits inside a framework, unless the program could go on or is at fault."""
    first = waits[os.readlink("/proc/self")]
    if any(each.is_timed and each is not first and not _is_autotuner(each) for each in waits.values()):
        return None
    tops = sys._current_frames()
    found = {thread: _in_framework(top) for thread, top in tops.items()}
    for thread, top in tops.items():
        if not found[thread] and any(name.endswith(".script_ops") for name in _modules(top)):
            return None  # The framework may only be waiting for this callback.
    if first_thread not in tops:
        return None
    top = tops[first_thread]
    in_jaxlib = Stuck("JAX", top) if _waits_in_jaxlib(first) else None
    if first.is_timed:
        polls = any("block_until_ready" in name for name in top.f_code.co_names)
        return in_jaxlib if polls and not _handles_signals() else None
    stuck = found[first_thread] or in_jaxlib
    return stuck if stuck or _handles_signals() else next(filter(None, found.values()), None)


def _handles_signals() -> bool:
    """A handler can run while the first thread polls or waits in Python, and may set the program going."""
    handlers = (signal.getsignal(number) for number in range(1, signal.NSIG))
    return any(callable(each) and each is not signal.default_int_handler for each in handlers)


def _waits_in_jaxlib(wait: Wait) -> bool:
    """JAX's compiled calls have no Python frame, so this goes by the return addresses on the stack."""
    callers = _callers(wait.stack_pointer, _WORDS_OF_STACK)
    if "/jaxlib/" in callers[0]:
        return True
    # Deeper words may be stale. A Python lock is never a condition variable, and leaves its own address.
    names = " ".join(callers)
    is_python_lock = "PyThread_acquire_lock" in names or "_PySemaphore_Wait" in names
    return "/jaxlib/" in names and "'pthread_cond_wait'" in names and not is_python_lock and not wait.is_timed


def _is_autotuner(wait: Wait) -> bool:
    return any("Model12OptimizeLoop" in each for each in _callers(wait.stack_pointer, _WORDS_OF_STACK))


def _is_memory_logger(numbers: list[str]) -> bool:
    """A process's first iterator starts it. It has no symbol, so it is known by how long it sleeps."""
    _, _, duration, _, _, _, stack_pointer, _ = (int(each, 16) for each in numbers)
    if _words(duration, 2) != _LOGGER_SLEEP:
        return False
    names = " ".join(_callers(stack_pointer, _WORDS_OF_SLEEP))
    return "/libtensorflow_framework.so" in names and "/libtensorflow_cc.so" in names


def _modules(top: FrameType) -> list[str]:
    return [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(top)]


def _in_framework(top: FrameType) -> Stuck | None:
    packages = (name.partition(".")[0] for name in _modules(top))
    framework = _FRAMEWORKS.get(next((each for each in packages if each != "safe_ml"), ""))
    return Stuck(framework, top) if framework else None


def _callers(stack_pointer: int, words: int) -> list[str]:
    """The library and the symbol to which each word at the top of the thread's stack points."""
    dladdr, names = ctypes.CDLL(None).dladdr, []
    for word in _words(stack_pointer, words):
        info = (ctypes.c_char_p * 4)()  # A Dl_info, whose first and third fields are names.
        names.append(f"{info[0]!r} {info[2]!r}" if dladdr(ctypes.c_void_p(word), info) else "")
    return names


def _words(address: int, count: int) -> list[int]:
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        return memoryview(os.pread(memory.fileno(), 8 * count, address)).cast("Q").tolist()


def _read(name: str) -> str:
    with open(f"/proc/self/{name}", "rb") as file:
        return file.read().decode(errors="replace")
