"""A bucket as a tree of files. A directory is a prefix of some key, or an empty object ending in a slash."""

from __future__ import annotations

import ctypes
import re
from typing import Any, Iterator, NamedTuple

from safe_ml._fixes.s3_filesystem import uploads
from safe_ml._fixes.s3_filesystem.calls import CALLS
from safe_ml._fixes.s3_filesystem.client import CLIENT, Location
from safe_ml._fixes.s3_filesystem.status import (
    FAILED_PRECONDITION,
    INVALID_ARGUMENT,
    NOT_FOUND,
    PERMISSION_DENIED,
    UNKNOWN,
    Failure,
)

_WILDCARD = re.compile(r"[*?[\\]")
_FNM_PATHNAME = 1


class Entry(NamedTuple):
    length: int
    mtime_nsec: int
    is_directory: bool


def stat(where: Location) -> Entry:
    if not where.key:
        CLIENT.request("head_bucket", where)
        return Entry(0, 0, True)
    try:
        head = CLIENT.request("head_object", where)
    except Failure as failure:
        # Under a policy that is limited to a prefix, S3 denies the HEAD of a directory's name.
        if failure.code not in (NOT_FOUND, PERMISSION_DENIED):
            raise
        directory = _directory(where)
        if directory:
            return directory
        raise _missing(where) if failure.code == NOT_FOUND else failure from None
    entry = Entry(head["ContentLength"], _nanoseconds(head), where.key.endswith("/"))
    # Some tools mark a directory with an empty object that has no slash.
    return entry if entry.length or entry.is_directory else _directory_if_listable(where) or entry


def check_is_directory(where: Location) -> None:
    # Where an object and a directory share a name, the directory can still be listed.
    if not (where.key and _directory(where)) and not stat(where).is_directory:
        raise Failure(FAILED_PRECONDITION, f"{where} is not a directory")


def children(where: Location) -> list[str]:
    return list(dict.fromkeys(name for name, _ in _names(where.as_directory(), "")))


def glob(pattern: Location) -> list[str]:
    """Match as TensorFlow does, but with no threads: its caller may hold the GIL that they need."""
    wildcard = _WILDCARD.search(pattern.key)
    try:
        if not wildcard:
            stat(pattern)
            return [str(pattern)]
        fixed = pattern.key.rfind("/", 0, wildcard.start()) + 1
        levels = [level for level in pattern.key[fixed:].split("/") if level]
        return sorted(set(_matches(Location(pattern.bucket, pattern.key[:fixed]), levels)))
    except Failure as failure:
        if failure.code != NOT_FOUND:
            raise
        return []


def _matches(directory: Location, levels: list[str]) -> Iterator[str]:
    fnmatch, level = ctypes.PyDLL(None).fnmatch, levels[0].encode()
    for name, is_directory in _names(directory, _WILDCARD.split(levels[0])[0]):
        if fnmatch(level, name.encode(), _FNM_PATHNAME) == 0:
            if len(levels) == 1:
                yield str(directory.plus(name))
            elif is_directory:
                yield from _matches(directory.plus(name + "/"), levels[1:])


def make_directory(where: Location) -> None:
    if not where.key:
        stat(where)
    elif not _directory_if_listable(where):
        CLIENT.request("put_object", where.as_directory(), Body=b"")


def delete_file(where: Location) -> None:
    CLIENT.request("delete_object", where.as_object())


def delete_directory(where: Location) -> None:
    marker = where.as_object().as_directory()
    keys = [each["Key"] for each in _first_objects(marker, 2)]
    if keys == [marker.key]:
        delete_file(marker)
    elif keys:
        raise Failure(FAILED_PRECONDITION, f"{where} is not empty")


def delete_tree(where: Location) -> None:
    # One request for each key: the batch request is XML, which cannot hold every character of a key.
    found = False
    for page in _objects(where.as_directory()):
        found = found or bool(page)
        CALLS.in_parallel(delete_file, [each.where for each in page])
    if not found and not stat(where).is_directory:
        delete_file(where)


def copy(source: Location, target: Location) -> None:
    stored = _object(source)
    if stored is None:
        stat(source)
        raise Failure(FAILED_PRECONDITION, f"{source} is a directory")
    if source != target:
        uploads.copy(stored, target.as_object())


def rename(source: Location, target: Location) -> None:
    """Nothing is deleted until everything has been copied."""
    stored = _object(source)
    if stored:
        moves = {stored: Location(target.bucket, target.key.rstrip("/")).as_object()}
    else:
        source, target = source.as_directory(), target.as_object().as_directory()
        if target != source and target.bucket == source.bucket and target.key.startswith(source.key):
            raise Failure(INVALID_ARGUMENT, f"cannot move {source} into itself")
        found = [each for page in _objects(source) for each in page]
        moves = {each: target.plus(each.where.key[len(source.key) :]) for each in found}
    if not moves:
        raise _missing(source)
    sources = [each for each, place in moves.items() if each.where != place]
    if not {each.where for each in sources}.isdisjoint(moves.values()):
        raise Failure(FAILED_PRECONDITION, f"moving {source} to {target} would overwrite its own files")
    CALLS.in_parallel(lambda each: uploads.copy(each, moves[each]), sources)
    CALLS.in_parallel(delete_file, [each.where for each in sources])


def _object(where: Location) -> uploads.Stored | None:
    if where.as_object().key.endswith("/"):
        return None
    try:
        head = CLIENT.request("head_object", where)
    except Failure as failure:
        if failure.code == NOT_FOUND or (failure.code == PERMISSION_DENIED and _directory(where)):
            return None
        raise
    return uploads.Stored(where, head.get("ETag", ""), head["ContentLength"])


def _directory(where: Location) -> Entry | None:
    first = _first_objects(where.as_directory(), 1)
    return Entry(0, _nanoseconds(first[0]), True) if first else None


def _directory_if_listable(where: Location) -> Entry | None:
    try:
        return _directory(where)
    except Failure as failure:
        if failure.code != PERMISSION_DENIED:
            raise
        return None


def _first_objects(prefix: Location, count: int) -> list[Any]:
    found: list[Any] = []
    # S3 may send fewer keys than were asked for, or none, and still have more.
    for page in _pages(prefix, MaxKeys=count):
        found += page.get("Contents", ())
        if len(found) >= count:
            break
    return found


def _objects(prefix: Location) -> Iterator[list[uploads.Stored]]:
    for page in _pages(prefix):
        yield [
            uploads.Stored(Location(prefix.bucket, each["Key"]), each.get("ETag", ""), each["Size"])
            for each in page.get("Contents", ())
        ]


def _names(directory: Location, start: str) -> Iterator[tuple[str, bool]]:
    """The children whose names begin with `start`, and whether each is a directory."""
    for page in _pages(directory.plus(start), Delimiter="/"):
        keys = [each["Prefix"] for each in page.get("CommonPrefixes", ())]
        for key in keys + [each["Key"] for each in page.get("Contents", ())]:
            # A marker, and on some stores the prefix itself, leave no name.
            name, slash, _ = key[len(directory.key) :].partition("/")
            if name:
                yield name, bool(slash)


def _pages(prefix: Location, **options: Any) -> Iterator[Any]:
    while True:
        page = CLIENT.request("list_objects_v2", prefix, Prefix=prefix.key, **options)
        yield page
        if not page.get("IsTruncated"):
            return
        token = page.get("NextContinuationToken")
        if not token or token == options.get("ContinuationToken"):
            raise Failure(UNKNOWN, f"{prefix}: the server cut the listing short, with no way to continue it")
        options["ContinuationToken"] = token


def _nanoseconds(described: Any) -> int:
    modified = described.get("LastModified")
    return round(modified.timestamp() * 1000) * 1_000_000 if modified else 0


def _missing(where: Location) -> Failure:
    return Failure(NOT_FOUND, f"Object {where} does not exist")
