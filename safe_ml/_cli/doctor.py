"""``safe-ml doctor``: will a job crash here, and why?"""

from __future__ import annotations

import json
import shutil
from typing import Any, Iterator

from safe_ml._cli.installed import installed_versions
from safe_ml._cli.layout import HOW_TO_APPLY, paragraph, row
from safe_ml._core import settings
from safe_ml._core.versions import parse_version
from safe_ml._fixes import FIXES
from safe_ml._fixes.thread_budget.sizes import stock_threads
from safe_ml._limits import rlimits
from safe_ml._limits.budget import thread_budget

HEALTHY, FIXABLE, NEEDS_MENDING = 0, 1, 3
_SHARED_MEMORY = "/dev/shm"


def doctor(*, as_json: bool) -> int:
    findings = _examine()
    print(json.dumps(findings, indent=2) if as_json else "\n".join(_describe(findings)))
    if findings["unfixable"]:
        return NEEDS_MENDING
    return FIXABLE if findings["faults"] else HEALTHY


def _examine() -> dict[str, Any]:
    installed = installed_versions()
    versions = {name: parse_version(version) for name, version in installed.items()}
    disabled = settings.disabled_fixes([fix.name for fix in FIXES])
    budget = thread_budget()
    faults, unfixable = [], []
    for fix in FIXES:
        why = fix.risk(versions)
        if why:
            faults.append({"fix": fix.name, "why": why, "remedy": fix.remedy})
        if why and fix.name in disabled:
            unfixable.append({"problem": f"SAFE_ML_DISABLE turns off {fix.name}.", "remedy": "Take it out."})
        obstacle = fix.obstacle(versions)
        if obstacle:
            unfixable.append({"problem": obstacle[0], "remedy": obstacle[1]})
    return {
        "installed": installed,
        "limits": {
            "cpus": {"value": budget.cpus, "source": budget.cpus_source},
            "thread_headroom": {"value": budget.headroom, "source": budget.headroom_source},
            "descriptors": {"value": rlimits.soft_limit("RLIMIT_NOFILE"), "source": "RLIMIT_NOFILE"},
            "shared_memory_bytes": {"value": _free_shared_memory(), "source": f"free in {_SHARED_MEMORY}"},
        },
        "visible_cpus": budget.visible_cpus,
        "stock_threads": stock_threads(budget.visible_cpus),
        "faults": faults,
        "unfixable": unfixable,
    }


def _free_shared_memory() -> int | None:
    try:
        return shutil.disk_usage(_SHARED_MEMORY).free
    except OSError:
        return None


def _describe(findings: dict[str, Any]) -> Iterator[str]:
    yield "Installed"
    for name, version in findings["installed"].items():
        yield row(name.replace("_", "-"), version)
    yield "\nLimits"
    yield from _describe_limits(findings)
    if findings["faults"]:
        yield "\nFaults that apply here"
    for fault in findings["faults"]:
        why = fault["why"].rstrip(".")
        yield row(fault["fix"], f"{why[0].upper()}{why[1:]}.", 18)
        yield row("", f"Fix: {fault['remedy']}", 18)
    if findings["unfixable"]:
        yield "\nWhat no patch can fix"
    for obstacle in findings["unfixable"]:
        yield row("-", f"{obstacle['problem']} {obstacle['remedy']}", 2)
    if findings["faults"]:
        yield "\n" + paragraph(HOW_TO_APPLY)
    elif not findings["unfixable"]:
        yield "\nNone of the faults that safe_ml knows applies here."


def _describe_limits(findings: dict[str, Any]) -> Iterator[str]:
    cpus, threads, descriptors, memory = findings["limits"].values()
    yield row("CPUs", f"{cpus['value']} usable of {findings['visible_cpus']} visible ({cpus['source']})")
    room = (
        "no limit" if threads["value"] is None else f"room for {threads['value']} more ({threads['source']})"
    )
    yield row("threads", f"{room}; a stock Keras fit starts about {findings['stock_threads']}")
    yield row("descriptors", f"{descriptors['value'] or 'no limit'} ({descriptors['source']})")
    free = memory["value"]
    yield row(
        "shared memory", f"no {_SHARED_MEMORY}" if free is None else f"{free >> 20} MiB {memory['source']}"
    )
