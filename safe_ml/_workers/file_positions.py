"""Gives a forked worker its own position in the files that it inherits for reading and seeks in.

Otherwise all workers and their parent share one, and a seek in one moves the next read of another.
Workers that only read on are dividing the file by that position, so they keep it.
"""

from __future__ import annotations

import fcntl
import os
import stat
from functools import partial
from typing import Callable, NamedTuple

from safe_ml._core.interrupts import ignoring
from safe_ml._limits.files import read
from safe_ml._workers.first_seek import Seek, before_first_seek

_STDERR = 2
_START_SIZE = 512
# Workers cannot divide these, since their readers go by stored offsets. Each is the place and the bytes by
# which a file says what it is.
_WITH_OFFSETS = ((0, b"PK\x03\x04"), (257, b"ustar"), (0, b"\x89HDF\r\n"))  # zip or .npz, tar, HDF5
# Nor these, but a stream may count on one worker taking all of a small one, and the others finding its end.
_WITH_READER_STATE = (
    (0, b"\x1f\x8b\x08"),  # gzip, BAM
    (4, b"1AY&SY"),  # bzip2
    (0, b"\xfd7zXZ"),  # xz
    (0, b"\x0a\x23\xd7\xce"),  # RecordIO
)


class OpenFile(NamedTuple):
    descriptor: int
    status: os.stat_result
    flags: int
    position: int


def note() -> list[OpenFile]:
    """List the regular files that are open for reading only. Call it just before the fork."""
    files = []
    with ignoring(OSError):  # There is no /proc, or no descriptor to read it with.
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with ignoring(OSError):  # It has been closed, or has no position.
                status = os.fstat(descriptor)
                if descriptor > _STDERR and stat.S_ISREG(status.st_mode):
                    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                    if flags & os.O_ACCMODE == os.O_RDONLY:
                        position = os.lseek(descriptor, 0, os.SEEK_CUR)
                        files.append(OpenFile(descriptor, status, flags, position))
    return files


def make_own(files: list[OpenFile] | None, work: object, *, is_stream: bool, is_alone: bool) -> None:
    """In the worker, reopen each file that cannot be divided now, and any other if it first seeks there.

    Args:
        files: None if the worker was not forked from its parent. A fork server may have opened some.
        work: What leads to the dataset, and so to its file objects.
        is_stream: Whether the samples come in sequence, not by index. Workers may then rewind a file, and
            go on to divide it.
        is_alone: Whether its loader has no other worker.
    """
    formats = _WITH_OFFSETS if is_stream else _WITH_OFFSETS + _WITH_READER_STATE
    reopeners: dict[int, Callable[[Seek], None]] = {}
    for file in note() if files is None else files:
        with ignoring(OSError):  # It has been closed.
            # The kernel's own files have no size, and to read some of them is to empty them.
            start = os.pread(file.descriptor, min(file.status.st_size, _START_SIZE), 0)
            if any(start.startswith(mark, place) for place, mark in formats):
                _reopen(file)
            elif not is_stream:
                reopeners[file.descriptor] = partial(_reopen_for_seek, file, is_alone)
    if reopeners:
        before_first_seek(reopeners, work)


def _reopen_for_seek(file: OpenFile, is_alone: bool, seek: Seek) -> None:
    # With no buffer, the position can pass exactly between processes. A rewind may be meant for all the
    # workers, and a lone worker may be handing over to the next epoch's.
    is_rewind = (seek.offset, seek.whence) == (0, os.SEEK_SET)
    if seek.is_buffered or not (is_rewind or is_alone):
        _reopen(file)


def _reopen(file: OpenFile) -> None:
    with ignoring(OSError):  # It cannot be reopened, so it stays as it is.
        if _is_unchanged(file) and not _is_locked(file):
            # This path leads to the same file even if that has been renamed or deleted.
            fresh = os.open(f"/proc/self/fd/{file.descriptor}", file.flags & ~os.O_NOFOLLOW)
            try:
                os.lseek(fresh, file.position, os.SEEK_SET)
                os.dup2(fresh, file.descriptor, os.get_inheritable(file.descriptor))
            finally:
                os.close(fresh)


def _is_unchanged(file: OpenFile) -> bool:
    """Its number may have gone to another file, or to the same one opened for writing."""
    flags = fcntl.fcntl(file.descriptor, fcntl.F_GETFL)
    return flags == file.flags and os.path.samestat(file.status, os.fstat(file.descriptor))


def _is_locked(file: OpenFile) -> bool:
    """The lock belongs to the shared open file, so a worker with its own would wait for its parent."""
    return "\nlock:" in read(f"/proc/self/fdinfo/{file.descriptor}")
