"""Plays the named functions of a script in one fresh interpreter, and hands out what each returned.

A framework takes seconds to import, so many scenarios share a process. The script's side is `in_script`.
"""

import functools
import json
import os
import re

from tests.helpers import AUTOPATCH, ROOT, Outcome, run
from tests.in_script import RESULT


class Results(Outcome):
    """``results[name]`` is what that scenario returned, and `error` gives what it raised."""

    def __init__(self, outcome):
        super().__init__(outcome.status, outcome.stdout, outcome.stderr)
        lines = [line[len(RESULT) :] for line in self.stdout.splitlines() if line.startswith(RESULT)]
        self._endings = {name: ending for name, *ending in map(json.loads, lines)}

    def __getitem__(self, name):
        assert not self.error(name), self.error(name)
        return self._endings[name][0]

    def error(self, name):
        """The scenario's traceback, or an empty string."""
        assert name in self._endings, f"the scenario {name} did not end\n{self!r}"
        return self._endings[name][1]


def names(script, *marks):
    """The script's functions that are marked ``@scenario``, or with one of the further `marks`."""
    pattern = rf"^@(?:{'|'.join(('scenario', *marks))})\ndef (\w+)"
    return tuple(re.findall(pattern, script.read_text(), re.MULTILINE))


def search_path(script):
    """A PYTHONPATH on which a script finds its neighbours and `tests.in_script`."""
    return os.pathsep.join(filter(None, [str(script.parent), str(ROOT), os.environ.get("PYTHONPATH")]))


def play(script, *scenarios, first=AUTOPATCH, env=None, timeout=400, **options):
    """Other options are those of `helpers.run`."""
    env = {"PYTHONPATH": search_path(script), **(env or {})}
    return Results(run(script, *scenarios, first=first, env=env, timeout=timeout, **options))


@functools.lru_cache(maxsize=None)
def play_once(script, *scenarios, first=AUTOPATCH, **env):
    """Like `play`, for several tests that each look at a part of one run."""
    return play(script, *scenarios, first=first, env=env)
