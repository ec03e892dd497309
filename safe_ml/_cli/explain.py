"""``safe-ml explain``: names the cause and the fix of the crashes in logs."""

from __future__ import annotations

import json
import sys
from typing import Iterator, Sequence

from safe_ml._cli import log_reader
from safe_ml._cli.layout import HOW_TO_APPLY, paragraph, row, show
from safe_ml._cli.log_search import Finding, search

RECOGNISED, NOT_RECOGNISED, UNREADABLE = 0, 1, 2
_NOTHING = "No crash that safe_ml fixes was found. Hangs and leaks leave no text: try 'safe-ml doctor'."


def explain(paths: Sequence[str], *, as_json: bool) -> int:
    findings: list[Finding] = []
    unreadable: list[OSError] = []
    damaged: list[OSError] = []
    for path in log_reader.find_logs(paths, unreadable.append):
        try:
            with log_reader.open_log(path, damaged.append) as log:
                findings += search(log_reader.blocks(log), path)
        except OSError as error:
            unreadable.append(error)
    for problem in (*unreadable, *damaged):
        print(f"safe-ml: {problem}", file=sys.stderr)
    failed = unreadable or (damaged and not findings)
    if failed and not findings:
        return UNREADABLE
    if as_json:
        show(json.dumps({"findings": [each._asdict() for each in findings]}, indent=2))
    else:
        show("\n".join(_describe(findings, name_files={each.file for each in findings} != set(paths[:1]))))
    return UNREADABLE if failed else RECOGNISED if findings else NOT_RECOGNISED


def _describe(findings: list[Finding], name_files: bool) -> Iterator[str]:
    def place(finding: Finding) -> str:
        return f"{finding.file}, line {finding.line}" if name_files else f"line {finding.line}"

    alike: dict[tuple[str, bool], list[Finding]] = {}
    for finding in findings:
        alike.setdefault((finding.fix, finding.already_on), []).append(finding)
    for first, *others in alike.values():
        yield f"{first.fix} ({place(first)})"
        yield row("Found", first.text, 7)
        yield from (row("Also", place(other), 7) for other in others)
        yield row("Cause", first.cause, 7)
        yield row("Fix", first.remedy, 7)
        if first.already_on:
            yield row("Next", f"This log shows that safe_ml was already on. {first.next_step}", 7)
        yield ""
    if not findings:
        yield paragraph(_NOTHING)
    elif not all(finding.already_on for finding in findings):
        yield paragraph(HOW_TO_APPLY)
