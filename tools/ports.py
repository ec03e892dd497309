"""Free ports on loopback, for the tests, the demo and the benchmarks."""

import contextlib
import socket


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def free_addresses(count):
    return [f"127.0.0.1:{port}" for port in free_ports(count)]
