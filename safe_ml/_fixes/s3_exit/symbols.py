"""Finds functions that a loaded library does not export, through its ELF symbol table.

Only a few entries are wanted from a table of about 100,000, so it is searched as bytes. An ELF
library would take seconds to walk it.
"""

from __future__ import annotations

import mmap
import os
import struct
from typing import Iterator, NamedTuple

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_SYMBOL_TABLE = 2
_FUNCTION = 2


class Code(NamedTuple):
    """The executable mapping of a loaded library."""

    path: str
    start: int
    end: int
    file_offset: int


class _Section(NamedTuple):
    kind: int
    address: int
    offset: int
    size: int
    link: int


def loaded_code(file_name: str) -> Code | None:
    """Return where the library of this name is mapped, or None if it is not loaded."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, offset, _, _, *rest = os.fsdecode(line).rstrip("\n").split(None, 5)
            # A file replaced since it was loaded is listed as "NAME (deleted)", and fails to open.
            if rest and "x" in permissions and os.path.basename(rest[0]).split(" ")[0] == file_name:
                start, end = (int(edge, 16) for edge in span.split("-"))
                return Code(rest[0], start, end, int(offset, 16))
    return None


def function_address(code: Code, symbol: bytes) -> int | None:
    """Return the function's address in this process, or None if the library does not list it."""
    with open(code.path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
        offset = _file_offset(image, symbol)
    if offset is None or not 0 <= offset - code.file_offset < code.end - code.start:
        return None
    return code.start + offset - code.file_offset


def _file_offset(image: mmap.mmap, symbol: bytes) -> int | None:
    sections = _sections(image)
    for table in (section for section in sections if section.kind == _SYMBOL_TABLE):
        for name_offset in _occurrences(image, symbol + b"\0", sections[table.link]):
            for entry in _occurrences(image, struct.pack("<I", name_offset), table):
                if entry % _SYMBOL.size:
                    continue
                _, info, _, home, address, _ = _SYMBOL.unpack_from(image, table.offset + entry)
                if info & 0xF == _FUNCTION and 0 < home < len(sections):
                    return int(address - sections[home].address + sections[home].offset)
    return None


def _sections(image: mmap.mmap) -> list[_Section]:
    if image[: len(_ELF_64_LITTLE_ENDIAN)] != _ELF_64_LITTLE_ENDIAN:
        return []
    (first,) = struct.unpack_from("<Q", image, 0x28)
    size, count = struct.unpack_from("<HH", image, 0x3A)
    headers = (_SECTION_HEADER.unpack_from(image, first + index * size) for index in range(count))
    return [_Section(header[1], *header[3:7]) for header in headers]


def _occurrences(image: mmap.mmap, needle: bytes, section: _Section) -> Iterator[int]:
    end = section.offset + section.size
    position = image.find(needle, section.offset, end)
    while position >= 0:
        yield position - section.offset
        position = image.find(needle, position + 1, end)
