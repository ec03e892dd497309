"""Makes objects, from a local file or from other objects. Each appears whole or not at all."""

from __future__ import annotations

import io
import os
from typing import Any, Callable, NamedTuple

from safe_ml._fixes.s3_filesystem import FIX
from safe_ml._fixes.s3_filesystem.calls import CALLS
from safe_ml._fixes.s3_filesystem.client import CLIENT, Location, number_from
from safe_ml._fixes.s3_filesystem.status import CANCELLED, NOT_FOUND, Failure

# S3's limits on a multipart upload. A single request cannot write or copy more than one part's worth.
_SMALLEST_PART = 5 << 20
_LARGEST_PART = 5 << 30
_MOST_PARTS = 10_000
# tensorflow-io's default, and so the same ETags.
_UPLOAD_PART = 50 << 20
# A copy moves no data through this machine, so larger parts only save requests.
COPY_PART = 512 << 20
_CONTENT_TYPE = "application/octet-stream"
_COPIED_HEADERS = ("CacheControl", "ContentDisposition", "ContentEncoding", "ContentType", "Metadata")


class Stored(NamedTuple):
    """One version of an object."""

    where: Location
    etag: str
    size: int


def upload(descriptor: int, size: int, target: Location, earlier: Stored | None) -> Stored:
    """Store a file. `earlier` holds its first bytes, which need not be sent again."""
    part = number_from("S3_MULTI_PART_UPLOAD_CHUNK_SIZE") or _UPLOAD_PART

    def send(span: range, **upload: Any) -> Any:
        return CLIENT.request("upload_part", target, Body=_Slice(descriptor, span), **upload)["ETag"]

    if earlier and earlier.size >= _SMALLEST_PART:
        kept = earlier

        def copy_or_send(span: range, **upload: Any) -> Any:
            return send(span, **upload) if span.start >= kept.size else _copy_part(kept, target, span, upload)

        try:
            if CLIENT.request("head_object", target)["ETag"] == kept.etag:
                # Half of the parts each.
                spans = split(range(kept.size), COPY_PART, 2) + split(range(kept.size, size), part, 2)
                return Stored(target, _in_parts(target, spans, copy_or_send, ContentType=_CONTENT_TYPE), size)
        except Failure as failure:
            # The object has changed, or may not be read. The whole file is still here to send.
            if failure.code == CANCELLED:
                raise
    spans = split(range(size), part)
    if len(spans) > 1:
        return Stored(target, _in_parts(target, spans, send, ContentType=_CONTENT_TYPE), size)
    # Given bytes, boto3 saves the round trip of "Expect: 100-continue".
    body = _Slice(descriptor, range(size))
    small = size <= 1 << 20
    reply = CLIENT.request(
        "put_object", target, Body=body.read() if small else body, ContentType=_CONTENT_TYPE
    )
    return Stored(target, reply.get("ETag", ""), size)


def copy(source: Stored, target: Location) -> None:
    spans = split(range(source.size), COPY_PART)
    if len(spans) <= 1:
        CLIENT.request("copy_object", target, CopySource=_copy_source(source))
        return
    head = CLIENT.request("head_object", source.where)
    headers = {name: head[name] for name in _COPIED_HEADERS if name in head}
    _in_parts(target, spans, lambda span, **upload: _copy_part(source, target, span, upload), **headers)


def split(whole: range, part: int, share: int = 1) -> list[range]:
    """Cut into parts that S3 accepts, of about the size `part`. A short remainder joins the last one."""
    part = max(part, _SMALLEST_PART, -(-len(whole) * share // _MOST_PARTS))
    part = min(part, _LARGEST_PART - _SMALLEST_PART)
    starts = whole[: max(1, len(whole) - _SMALLEST_PART + 1) : part]
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], whole.stop])]


def _copy_source(source: Stored) -> dict[str, str]:
    return {"Bucket": source.where.bucket, "Key": source.where.key}


def _copy_part(source: Stored, target: Location, span: range, upload: dict[str, Any]) -> Any:
    return CLIENT.request(
        "upload_part_copy",
        target,
        CopySource=_copy_source(source),
        CopySourceIfMatch=source.etag,
        CopySourceRange=f"bytes={span.start}-{span.stop - 1}",
        **upload,
    )["CopyPartResult"]["ETag"]


def _in_parts(target: Location, spans: list[range], make_part: Callable[..., str], **headers: Any) -> str:
    parts: list[dict[str, Any]] = [{"PartNumber": index + 1} for index in range(len(spans))]

    def make(part: dict[str, Any]) -> None:
        part["ETag"] = make_part(spans[part["PartNumber"] - 1], UploadId=upload_id, **part)

    upload_id = CLIENT.request("create_multipart_upload", target, **headers)["UploadId"]
    try:
        CALLS.in_parallel(make, parts)
        listed = {"Parts": parts}
        reply = CLIENT.request(
            "complete_multipart_upload", target, UploadId=upload_id, MultipartUpload=listed
        )
        return str(reply.get("ETag", ""))
    except BaseException:
        try:
            CLIENT.request("abort_multipart_upload", target, UploadId=upload_id)
        except Failure as failure:
            if failure.code != NOT_FOUND:
                FIX.report.warn(f"the failed multipart upload {upload_id} is still open: {failure}")
        raise


class _Slice(io.RawIOBase):
    """A range of a file, which boto3 reads a little at a time and rewinds to retry."""

    def __init__(self, descriptor: int, span: range) -> None:
        self._descriptor = descriptor
        self._span = span
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self._span))[whence]
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        rest = self._span[self._position :]
        count = len(rest) if size is None or size < 0 else min(size, len(rest))
        data = os.pread(self._descriptor, count, rest.start)
        self._position += len(data)
        return data
