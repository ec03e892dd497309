"""``safe-ml explain``: finds the crashes that we fix in a log."""

from __future__ import annotations

import gzip
import json
import re
import sys
import zlib
from typing import TYPE_CHECKING, Any, Iterable, Iterator

from safe_ml._cli import log_reader
from safe_ml._cli.layout import HOW_TO_APPLY, paragraph, row
from safe_ml._fixes import FIXES

if TYPE_CHECKING:
    from safe_ml._core.fix import Fix

RECOGNISED, NOT_RECOGNISED = 0, 1
# How far before a message its traceback may begin, with other processes' lines in between.
_NEAR_CHARACTERS = 1 << 14
_EXCERPT_MARGIN = 80


def explain(path: str, *, as_json: bool) -> int:
    opener: Any = gzip.open if path.endswith(".gz") else open
    with sys.stdin.buffer if path == "-" else opener(path, "rb") as log:
        try:
            findings = _search(log_reader.blocks(log))
        except (EOFError, zlib.error) as error:
            raise OSError(f"{path} is a damaged gzip file: {error}") from error
    if as_json:
        print(json.dumps({"findings": findings}, indent=2))
    else:
        # The excerpts are the user's own bytes, which the terminal's encoding may lack.
        text = "\n".join(_describe(findings))
        print(text.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
    return RECOGNISED if findings else NOT_RECOGNISED


def _search(blocks: Iterable[str]) -> list[dict[str, Any]]:
    """Return each fix's first symptom, in the order of the log."""
    findings: dict[str, dict[str, Any]] = {}
    before, lines_before = "", 0
    for block in blocks:
        text = before + block
        for fix in FIXES:
            match = None if fix.name in findings else _first_symptom(fix, text, len(before))
            if match:
                findings[fix.name] = {
                    "fix": fix.name,
                    "line": lines_before + text.count("\n", len(before), match.start()) + 1,
                    "text": _excerpt(text, match),
                    "cause": fix.cause,
                    "remedy": fix.remedy,
                }
        before, lines_before = text[-_NEAR_CHARACTERS:], lines_before + block.count("\n")
    return sorted(findings.values(), key=lambda finding: finding["line"])


def _first_symptom(fix: Fix, text: str, start: int) -> re.Match[str] | None:
    firsts = []
    for symptom in fix.symptoms:
        if symptom.pattern is None:
            continue
        near = re.compile(symptom.near or "", re.MULTILINE)
        if not near.search(text):
            continue
        for match in re.compile(symptom.pattern, re.MULTILINE).finditer(text, start):
            if near.search(text, max(0, match.start() - _NEAR_CHARACTERS), match.end()):
                firsts.append(match)
                break
    return min(firsts, key=lambda match: match.start(), default=None)


def _excerpt(text: str, match: re.Match[str]) -> str:
    lead = text[max(0, match.start() - _EXCERPT_MARGIN) : match.start()].rpartition("\n")[2]
    trail = text[match.end() : match.end() + _EXCERPT_MARGIN].partition("\n")[0]
    excerpt = lead + match.group()[: 3 * _EXCERPT_MARGIN] + trail
    return "".join(character if character.isprintable() else " " for character in excerpt).strip()


def _describe(findings: list[dict[str, Any]]) -> Iterator[str]:
    for finding in findings:
        yield f"{finding['fix']} (line {finding['line']})"
        for label, key in (("Found", "text"), ("Cause", "cause"), ("Fix", "remedy")):
            yield row(label, finding[key], 7)
        yield ""
    nothing = (
        "No crash that safe_ml fixes is in this log. Hangs and leaks leave no text: try 'safe-ml doctor'."
    )
    yield paragraph(HOW_TO_APPLY if findings else nothing)
