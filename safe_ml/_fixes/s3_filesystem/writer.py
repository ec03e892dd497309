"""Collects a file on local disk, and stores all of it at each flush and at the close.

S3 cannot append. This way memory stays small, and no upload is open between two calls.
"""

from __future__ import annotations

import os
import tempfile
import threading
from typing import Any

from safe_ml._fixes.s3_filesystem import uploads
from safe_ml._fixes.s3_filesystem.client import CLIENT, Location
from safe_ml._fixes.s3_filesystem.interrupts import pass_on_if_from_handler
from safe_ml._fixes.s3_filesystem.reader import Reader
from safe_ml._fixes.s3_filesystem.status import FAILED_PRECONDITION, NOT_FOUND, RESOURCE_EXHAUSTED, Failure

# No S3 object is larger.
_EVERYTHING = 1 << 50


class Writer:
    def __init__(self, where: Location, *, append: bool, keep_unclosed: bool) -> None:
        CLIENT.connect()
        self.where = where
        self.size = 0
        self._keep_unclosed = keep_unclosed
        self._lock = threading.RLock()
        self._stored: uploads.Stored | None = None
        self._changed = True
        self._upload_failed = False
        self._inherited = False
        self._damage: tuple[int, str] | None = None
        self._last_append: tuple[object, int] = (None, 0)
        try:
            self._file = tempfile.TemporaryFile(buffering=0, prefix="safe_ml-s3-")  # noqa: SIM115
        except OSError as error:
            raise Failure(RESOURCE_EXHAUSTED, self._no_room(error)) from None
        if append:
            self._fetch()

    def _fetch(self) -> None:
        try:
            self.size = Reader(self.where).read(0, _EVERYTHING, self._write_at)
            self._changed = False
        except BaseException as error:
            if not isinstance(error, Failure) or error.code != NOT_FOUND:
                self.discard()
                raise

    def append(self, data: Any, call: object) -> None:
        """A second run for the same `call`, as after Ctrl-C, writes to the same place."""
        with self._lock:
            if self._inherited:
                raise Failure(FAILED_PRECONDITION, f"{self.where} was opened by the parent of this process")
            self._check_usable()
            if self._last_append[0] is not call:
                self._last_append = (call, self.size)
            offset = self._last_append[1]
            self._changed = True
            self._write_at(offset, data)
            self.size = offset + len(data)

    def _write_at(self, offset: int, data: Any) -> None:
        try:
            done = os.pwrite(self._file.fileno(), data, offset)
            while done < len(data):
                done += os.pwrite(self._file.fileno(), memoryview(data)[done:], offset + done)
        except Exception as error:
            pass_on_if_from_handler(error)
            # The file now lacks a piece, so it must never be stored.
            self._damage = (RESOURCE_EXHAUSTED, self._no_room(error))
            raise Failure(*self._damage) from None

    def flush(self) -> None:
        with self._lock:
            if self._changed and not self._inherited:
                self._check_usable()
                self._upload_failed = True
                self._stored = uploads.upload(self._file.fileno(), self.size, self.where, self._stored)
                self._changed = self._upload_failed = False

    def close(self) -> None:
        """After a failure the file stays open, so that the caller can try again."""
        with self._lock:
            self.flush()
            self.discard()

    @property
    def awaits_saving(self) -> bool:
        """Whether to store the file if nobody closes it. Not if the caller was told that it failed.

        TensorFlow's C++ code drops a new file unclosed only when it could not produce all of it.
        """
        is_sound = not (self._upload_failed or self._damage or self._inherited)
        return is_sound and (self._keep_unclosed or self._stored is not None)

    def discard(self) -> None:
        self._file.close()

    def disown(self) -> None:
        """In a forked child: leave the file and its upload to the parent."""
        self._inherited = True
        self._lock = threading.RLock()

    def _check_usable(self) -> None:
        if self._damage:
            raise Failure(*self._damage)
        if self._file.closed:
            raise Failure(FAILED_PRECONDITION, f"{self.where} is closed")

    def _no_room(self, error: Exception) -> str:
        return f"{self.where}: cannot write its temporary copy, whose folder TMPDIR sets: {error}"
