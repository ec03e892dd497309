"""Runs a command beside a one-node Slurm, in namespaces that end with it.

    python -m tools.slurm_node COMMAND...

It needs root and Debian's slurmctld, slurmd, slurm-client and munge. The node claims 32 CPUs and binds no
task to them. It has loopback as its only network, and cannot see the machine's cgroups or services.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from tools.ray_sandbox import can_isolate, private_network

CPUS = 32
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scancel", "sinfo")
_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin"])
_STATE = Path("/run/slurm")
_CONFIGURATION = f"""
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation={_STATE}/state
SlurmdSpoolDir={_STATE}/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
NodeName=localhost CPUs={CPUS}
PartitionName=all Nodes=ALL Default=YES
"""


def can_run_slurm():
    return os.getuid() == 0 and can_isolate() and all(shutil.which(name, path=_PATH) for name in PROGRAMS)


def slurm_node():
    """Return the words to put before a command. The checkout must be on its PYTHONPATH."""
    return [*private_network(), "unshare", "--uts", sys.executable, "-m", "tools.slurm_node", "--inside"]


def _start():
    assert os.getppid() == 1 and not Path("/proc/net/route").read_text().splitlines()[1:], "not isolated"
    for hidden in "/sys/fs/cgroup", "/run":
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "none", hidden], check=True)
    socket.sethostname("localhost")
    # Slurm resolves names with AI_ADDRCONFIG, which finds nothing while 127.0.0.1 is the only address.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)

    for folder in _STATE, Path("/run/munge"):
        folder.mkdir()
    key = _STATE / "munge.key"
    key.touch(0o600)
    key.write_bytes(os.urandom(64))
    (_STATE / "slurm.conf").write_text(_CONFIGURATION)
    # Slurm 22.05 loads a cgroup plugin even if nothing uses it. This one does nothing until it is used.
    (_STATE / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    os.environ.update(SLURM_CONF=str(_STATE / "slurm.conf"), PATH=_PATH)

    files = [f"--{name}-file={_STATE}/munge.{name}" for name in ("key", "log", "pid", "seed")]
    subprocess.run(["munged", *files], check=True)
    for daemon in "slurmctld", "slurmd":
        subprocess.run([daemon, "-L", _STATE / f"{daemon}.log"], check=True)
    deadline = time.monotonic() + 120
    while subprocess.run(["sinfo", "-h", "-o%t"], capture_output=True, text=True).stdout.strip() != "idle":
        if time.monotonic() > deadline:
            sys.exit("Slurm did not start:\n" + "".join(log.read_text() for log in _STATE.glob("*.log")))
        time.sleep(0.2)


if __name__ == "__main__":
    if sys.argv[1] != "--inside":
        sys.exit(subprocess.call([*slurm_node(), *sys.argv[1:]]))
    _start()
    os.execvp(sys.argv[2], sys.argv[2:])
