"""Stands for the user's program. It records what it was given, and with WAIT set it waits to be cancelled."""

import json
import os
import signal
import sys
import time
from pathlib import Path

was_patched = (
    "safe_ml" in sys.modules and sys.modules["safe_ml"].status()["thread-budget"].state != "disabled"
)

import safe_ml
from safe_ml._limits.schedulers import jobs_on_node


def on_terminate(*_):
    Path(f"terminated-{os.getpid()}").touch()
    sys.exit(0)


signal.signal(signal.SIGTERM, on_terminate)
assert was_patched and sys.argv[1:] == ["--epochs", "10"]
budget = safe_ml.thread_budget()
found = {
    "cpus": [budget.cpus, budget.cpus_source],
    "jobs": jobs_on_node(),
    "omp": os.getenv("OMP_NUM_THREADS"),
}
Path(f"rank-{os.getpid()}").write_text(json.dumps(found))
if os.environ.get("WAIT"):
    time.sleep(300)
