"""What a driver asks of its workers. Workers find this file through PYTHONPATH."""

import os
import sys


def look():
    """The fixes that are on in this process, its settings, and what a setup hook left."""
    fixes = sys.modules["safe_ml"].status() if "safe_ml" in sys.modules else {}
    return {
        "on": [name for name, status in fixes.items() if status.state != "disabled"],
        "env": {name: value for name, value in os.environ.items() if name.startswith(("SAFE_ML_", "USERS_"))},
    }


def users_hook():
    os.environ["USERS_HOOK"] = os.environ.get("USERS_HOOK", "") + "ran"


def look_in_task(**options):
    import ray

    return ray.get(ray.remote(look).options(**options).remote())


class Looker:
    def look(self):
        return look()


def look_in_actor(**options):
    import ray

    return ray.get(ray.remote(Looker).options(**options).remote().look.remote())
