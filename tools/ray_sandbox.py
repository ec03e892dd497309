"""Runs a command that starts Ray or a launcher, with loopback as its only network and no process left behind.

    python -m tools.ray_sandbox [--big-host CPUS TASKS] COMMAND...

--big-host simulates a host as tools.big_host does.
The sandbox needs unshare and ip, and either root or user namespaces.
"""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.big_host import big_host

_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "RAY_raylet_start_wait_time_s": "120",
    # At Ray's default of 15, any other load on the machine starves the workers.
    "RAY_worker_niceness": "0",
}


def private_network():
    """Return the words that give a command its own network, mounts and process table."""
    user = [] if os.getuid() == 0 else ["--map-root-user"]
    unshare = ["unshare", *user, "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    # The shell stays as process 1, which reaps orphans and whose end kills all that is left.
    return [*unshare, "bash", "-c", 'ip link set lo up && "$@"; exit $?', "-"]


@functools.lru_cache(maxsize=None)
def can_isolate():
    if not (shutil.which("unshare") and shutil.which("ip")):
        return False
    return subprocess.run([*private_network(), "true"], capture_output=True).returncode == 0


def ray_sandbox(inside=()):
    """Return the words to put before a command. `inside` are further such words, as from `big_host`."""
    home = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # Short, because Ray puts sockets deep inside it.
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    os.chmod(home, 0o777)
    # Without this file Ray asks the cloud's metadata address, even with usage statistics off.
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    variables = {**_VARIABLES, "HOME": home, "RAY_TMPDIR": home}
    # Last, because `inside` may set another HOME.
    return [*private_network(), *inside, "env", *(f"{name}={value}" for name, value in variables.items())]


if __name__ == "__main__":
    command, host = sys.argv[1:], []
    if command[0] == "--big-host":
        command, host = command[3:], big_host(int(command[1]), int(command[2]))
    sys.exit(subprocess.call([*ray_sandbox(host), *command]))
