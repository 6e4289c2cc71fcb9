"""Holds a two-node Ray cluster. Run it in a network namespace of its own.

It prints its address. The line "kill" kills the second node, and any other adds it anew.
Processes find their node's name in NODE.
"""

import fcntl
import os
import socket
import struct
import sys

import psutil

SIOCSIFFLAGS, UP_AND_RUNNING = 0x8914, 0x41
SMALL = {"num_cpus": 1, "object_store_memory": 100 * 2**20, "include_dashboard": False}
QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}

with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", UP_AND_RUNNING))
assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]

from ray.cluster_utils import Cluster  # noqa: E402

os.environ["NODE"] = "head"
cluster = Cluster(initialize_head=True, head_node_args={**SMALL, "_system_config": QUICK_TO_NOTICE})
try:
    os.environ["NODE"] = "second"
    second = cluster.add_node(**SMALL)
    print(cluster.address, flush=True)
    for line in sys.stdin:
        if line.strip() == "kill":
            cluster.remove_node(second, allow_graceful=False)
        else:
            second = cluster.add_node(**SMALL)
        print("done", flush=True)
finally:
    cluster.shutdown()
