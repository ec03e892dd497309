"""Samples this process's threads and descriptors, and keeps the peaks."""

from __future__ import annotations

import _thread
import contextlib
import errno
import os
import signal
import sys
import time
from collections import Counter
from typing import Iterator

from safe_ml._limits import rlimits
from safe_ml._limits.files import read

# Short enough to catch the pool of an iterator that lives for one small epoch.
_INTERVAL_SECONDS = 0.02
# Listing descriptors costs more than counting threads, so it is done this many times less often.
_DESCRIPTOR_STRIDE = 5


class Sampler:
    def __init__(self) -> None:
        # Both are by thread id. A thread that has only its process's name has an empty one here.
        self._names_at_peak: dict[int, str] = {}
        self._pools: dict[int, str] = {}
        self.threads = self.descriptors = 0
        self._running = sys.platform == "linux"
        if self._running:
            # With no room for a thread, there is still the sample at exit.
            with contextlib.suppress(RuntimeError):
                # Not threading's, which a program that joins every thread would wait for.
                _thread.start_new_thread(self._run, ())

    def stop(self) -> Sampler:
        if self._running:
            self._running = False
            self._sample_threads()
            self._sample_descriptors()
        return self

    @contextlib.contextmanager
    def starting_pool(self, name: str) -> Iterator[None]:
        before = rlimits.own_thread_ids()
        yield
        after = rlimits.own_thread_ids()
        if before and after:
            # Each iterator brings new ids, so those that the report can no longer need are dropped.
            for thread in set(self._pools).difference(after, self._names_at_peak):
                self._pools.pop(thread, None)
            self._pools.update(dict.fromkeys(after - before, name))

    def threads_by_pool(self) -> Counter[str]:
        return Counter(
            name or self._pools.get(thread, "unnamed") for thread, name in self._names_at_peak.items()
        )

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, range(1, signal.SIGSYS + 1))
        turn = 0
        while self._running:
            self._sample_threads()
            if turn % _DESCRIPTOR_STRIDE == 0:
                self._sample_descriptors()
            turn += 1
            time.sleep(_INTERVAL_SECONDS)

    def _sample_threads(self) -> None:
        count = rlimits.own_threads()
        if count > self.threads:
            own_name = read("/proc/self/comm")
            names = {thread: read(f"/proc/self/task/{thread}/comm") for thread in rlimits.own_thread_ids()}
            self._names_at_peak = {
                thread: "" if name == own_name else name.rstrip("\n0123456789_-/:. ")
                for thread, name in names.items()
                if name
            } or self._names_at_peak
            self.threads = count

    def _sample_descriptors(self) -> None:
        try:
            count = len(os.listdir("/proc/self/fd")) - 1  # Less the listing's own.
        except OSError as error:
            count = (rlimits.soft_limit("RLIMIT_NOFILE") or 0) if error.errno == errno.EMFILE else 0
        self.descriptors = max(self.descriptors, count)
