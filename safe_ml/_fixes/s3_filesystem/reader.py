"""Reads ranges of an object straight into TensorFlow's buffer."""

from __future__ import annotations

import contextlib
import ctypes
import time
import zlib
from typing import Any, Callable, Iterator, NamedTuple

from safe_ml._fixes.s3_filesystem.calls import CALLS
from safe_ml._fixes.s3_filesystem.client import CLIENT, Location
from safe_ml._fixes.s3_filesystem.interrupts import pass_on_if_from_handler
from safe_ml._fixes.s3_filesystem.status import FAILED_PRECONDITION, NOT_FOUND, OUT_OF_RANGE, UNKNOWN, Failure

_CHUNK = 1 << 20
# For a body that breaks off, which boto3 does not retry. As many attempts as its default for a request.
_ATTEMPTS = 5
_FIRST_PAUSE_S = 0.05


class _Version(NamedTuple):
    etag: str | None
    size: int


class _Stretch(NamedTuple):
    start: int
    end: int
    checksum: int


class Reader:
    """Never joins the bytes of two objects, but follows one that grows, as a log does.

    S3 cannot append, so a longer object counts as grown only if it has all that was read of the old one.
    """

    def __init__(self, where: Location, *, follows: bool = True) -> None:
        self.where = where
        self._version: _Version | None = None
        self._follows = follows
        # All that has been read, for as long as it has no gaps.
        self._seen: _Stretch | None = None

    @property
    def size(self) -> int:
        """That of the object that has been read so far."""
        return self._version.size if self._version else 0

    def read_into(self, address: int, offset: int, count: int) -> int:
        """Return how many bytes there were, which is under `count` only at the end of the object."""
        return self.read(offset, count, lambda at, data: ctypes.memmove(address + at, data, len(data)))

    def read(self, offset: int, count: int, store: Callable[[int, bytes], object]) -> int:
        """Pass each piece to `store`, with its distance from `offset`."""
        done = fruitless = changes = 0
        while done < count:
            response = self._get(offset + done, count - done)
            if response is None:
                break
            before, problem = done, "the body ended early"
            with contextlib.closing(response["Body"]):
                start, version = _extent(response)
                self._version = self._version or version
                if version != self._version:
                    changes += 1
                    if changes == _ATTEMPTS or not self._follow(version):
                        raise self._replaced()
                    continue
                count = min(count, max(version.size - offset, done))
                try:
                    for data in _pieces(response["Body"], offset + done - start, count - done):
                        store(done, data)
                        self._remember(offset + done, data)
                        done += len(data)
                except _BrokenBody as error:
                    problem = str(error)
            fruitless = fruitless + 1 if done == before else 0
            if done < count and fruitless:
                if fruitless == _ATTEMPTS:
                    raise Failure(UNKNOWN, f"{self.where}: the download broke off repeatedly: {problem}")
                time.sleep(_FIRST_PAUSE_S * 2**fruitless)
        return done

    def _get(self, offset: int, count: int) -> Any:
        try:
            return CLIENT.request("get_object", self.where, Range=f"bytes={offset}-{offset + count - 1}")
        except Failure as failure:
            if self._version and failure.code == NOT_FOUND:
                raise Failure(NOT_FOUND, f"{self.where} was deleted while it was being read") from None
            if failure.code != OUT_OF_RANGE:
                raise
        if self._version and offset < self._version.size:
            raise self._replaced()
        return None

    def _remember(self, offset: int, data: bytes) -> None:
        start, end, checksum = self._seen = self._seen or _Stretch(offset, offset, 0)
        if not start <= offset <= end:
            self._follows = False
        elif self._follows and offset + len(data) > end:
            self._seen = _Stretch(start, offset + len(data), zlib.crc32(data[end - offset :], checksum))

    def _follow(self, version: _Version) -> bool:
        """Move on to the object that is there now, if the old one has only grown into it."""
        if not self._follows or version.size <= self.size:
            return False
        if self._seen:
            start, end, expected = self._seen
            checksum = 0

            def add(_: int, data: bytes) -> None:
                nonlocal checksum
                checksum = zlib.crc32(data, checksum)

            again = Reader(self.where, follows=False)
            if again.read(start, end - start, add) < end - start or checksum != expected:
                return False
            version = again._version or version
        self._version = version
        return True

    def _replaced(self) -> Failure:
        return Failure(FAILED_PRECONDITION, f"{self.where} was replaced while it was being read")


class _BrokenBody(Exception):
    pass


def _extent(response: Any) -> tuple[int, _Version]:
    """Where the body starts, and of what it is a part. A server may ignore a range and send it all."""
    if "ContentRange" not in response:
        return 0, _Version(response.get("ETag"), response["ContentLength"])
    span, _, size = response["ContentRange"].split()[-1].partition("/")
    return int(span.partition("-")[0]), _Version(response.get("ETag"), int(size))


def _pieces(body: Any, skip: int, count: int) -> Iterator[bytes]:
    while count > 0:
        CALLS.check_cancelled()
        try:
            data = body.read(min(_CHUNK, skip or count))
        except Exception as error:
            pass_on_if_from_handler(error)
            raise _BrokenBody(type(error).__name__) from None
        if not data:
            return
        if skip:
            skip -= len(data)
        else:
            count -= len(data)
            yield data
