"""The thread that ends a forked child once it is deadlocked inside a framework."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import traceback

from safe_ml._fixes.fork_hang import FIX, deadlock
from safe_ml._fixes.fork_hang.separate_thread import SeparateThread
from safe_ml._limits.budget import thread_budget

_INTERVAL_S = 1.0
# Two equal looks prove a deadlock. The third is a margin, and still ends the child in about 4 s.
_LOOKS = 3
# A first thread that computed for this long in an interval is not just polling, and needs no look.
_BUSY_S = 0.02
# Nearer to a task limit than this, the program may need the place that the watchdog would take.
_LEAST_HEADROOM = 64
_MESSAGE = """\
Traceback (most recent call last):
{stack}RuntimeError: safe_ml: process {pid} was forked after {framework} had started, and is deadlocked: \
a fork does not copy the threads of {framework}'s pools, so nothing will run its work. Start it with spawn \
instead: multiprocessing.get_context("spawn") or multiprocessing.set_start_method("spawn").
"""


class Watchdog:
    def __init__(self) -> None:
        self._thread = SeparateThread(self._run)
        self.reset()

    def reset(self) -> None:
        """Call in a new child, on the thread that forked, which is the child's first thread."""
        self._first_thread = threading.get_ident()
        self._changing = threading.RLock()
        self._stop: threading.Event | None = None
        self._task = ""

    def start(self) -> None:
        with self._changing:
            if self._stop is not None:
                return
            headroom = thread_budget().headroom
            if headroom is not None and headroom < _LEAST_HEADROOM:
                FIX.report.decided(f"this child is not watched: it has room for only {headroom} threads")
                return
            self._stop = threading.Event()
            if not self._thread.start():
                self._stop = None

    def stop(self) -> bool:
        """End the thread, and return whether there was one."""
        with self._changing:
            if self._stop is None or self._stop.is_set():
                return False
            self._stop.set()
            self._thread.join()
            # The kernel lists the thread for a moment longer, and Python counts threads from that list.
            deadline = time.monotonic() + _INTERVAL_S
            while self._task and os.path.exists(f"/proc/{self._task}") and time.monotonic() < deadline:
                time.sleep(0.001)
            self._stop = None
            return True

    def _run(self) -> None:
        # Some sandboxes hide what a thread waits for.
        with FIX.report.bookkeeping(), contextlib.suppress(OSError):
            self._task = os.readlink("/proc/thread-self")
            self._watch(os.path.basename(self._task))

    def _watch(self, own_task: str) -> None:
        clock = time.pthread_getcpuclockid(self._first_thread)
        spent, last, looks = 0.0, None, 0
        while self._stop is not None and not self._stop.wait(_INTERVAL_S):
            spent, earlier = time.clock_gettime(clock), spent
            if spent - earlier > _BUSY_S:
                looks = 0
                continue
            if deadlock.first_thread_has_ended():
                return  # The process ends with its last thread, which must not be this one.
            waits = deadlock.private_waits(own_task)
            last, looks = waits, looks + 1 if waits == last else 1
            if waits and looks == _LOOKS:
                stuck = deadlock.find_stuck(waits, self._first_thread)
                if stuck and deadlock.private_waits(own_task) == waits:
                    _end(stuck)
                elif stuck:
                    looks = 0


def _end(stuck: deadlock.Stuck) -> None:
    stack = "".join(traceback.format_stack(stuck.frame))
    message = _MESSAGE.format(stack=stack, pid=os.getpid(), framework=stuck.framework)
    try:
        # An exception cannot reach a thread that waits in C++, and sys.stderr has a lock.
        os.write(2, message.encode(errors="backslashreplace"))
    finally:
        os._exit(1)
