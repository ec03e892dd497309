"""Starts a Ray cluster on loopback, and runs a command against it. The nodes end with the sandbox.

    python -m tools.ray_sandbox python -m tools.ray_cluster {ray-start,two-nodes} COMMAND...

ray-start is one node from ``ray start``, which takes submitted jobs and Ray Client. ``ray start`` adds no
second node while Ray is kept to loopback, so two-nodes uses Ray's own class for a cluster on one machine.
"""

import os
import subprocess
import sys
from pathlib import Path

DASHBOARD = "http://127.0.0.1:8265"
CLIENT = "ray://127.0.0.1:10001"
_CPUS, _STORE_BYTES = 4, 80 << 20


def ray_start():
    ray = Path(sys.executable).with_name("ray")
    # The token is saved in the sandbox's home, where the node and its drivers look for it.
    subprocess.run([ray, "get-auth-token", "--generate"], check=True, stdout=subprocess.DEVNULL)
    sizes = [f"--num-cpus={_CPUS}", f"--object-store-memory={_STORE_BYTES}"]
    services = ["--include-dashboard=true", "--ray-client-server-port=10001"]
    # With gRPC's fork handlers on, the server that Ray forks for a client often dies before it starts.
    env = dict(os.environ, GRPC_ENABLE_FORK_SUPPORT="0")
    start = [ray, "start", "--head", "--node-ip-address=127.0.0.1", *sizes, *services]
    subprocess.run(start, check=True, env=env)
    return "127.0.0.1:6379"


def two_nodes():
    """The nodes have the resources "first" and "second"."""
    from ray.cluster_utils import Cluster

    cluster = Cluster(shutdown_at_exit=False)
    for name in "first", "second":
        cluster.add_node(
            node_ip_address="127.0.0.1",
            num_cpus=_CPUS,
            object_store_memory=_STORE_BYTES,
            resources={name: 100},
            include_dashboard=False,
        )
    return cluster.address


def main(kind, *command):
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    if routes or not Path("~/ray_bootstrap_config.yaml").expanduser().exists():
        sys.exit("Ray would reach for the network here. Run this under tools.ray_sandbox.")
    address = {"ray-start": ray_start, "two-nodes": two_nodes}[kind]()
    sys.exit(subprocess.call(command, env=dict(os.environ, RAY_ADDRESS=address)))


if __name__ == "__main__":
    main(*sys.argv[1:])
