"""Starts two Ray nodes and runs sweeps on them. Only for a namespace with nothing but loopback."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

import psutil

SET_FLAGS, UP = 0x8914, 1
MEMORY = 100_000_000


def main():
    assert os.getpid() == 1, "every process must end with this one"
    assert not any(state.isup for state in psutil.net_if_stats().values()), "needs a new network"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))

    import ray

    head = ray.init(
        address="local",
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        resources={"TPU": 0},
        num_cpus=1,
        object_store_memory=MEMORY,
    )
    address = head.address_info["gcs_address"]
    # The second node has a folder named "private" of its own.
    Path("private").mkdir()
    mounted = ["sh", "-c", 'mount -t tmpfs none private && exec "$@"', "sh"]
    subprocess.check_call(["unshare", "--mount", *mounted, sys.executable, __file__, address])
    report = {"nodes": sum(node["Alive"] for node in ray.nodes())}
    for out in ("private", "shared"):
        command = [sys.executable, "-m", "trl_agents", "sweep", "s.toml", "--ray", address]
        done = subprocess.run([*command, "--out", out], capture_output=True, text=True)
        print(done.stdout, done.stderr)
        report[out] = done.returncode, done.stderr
    Path("report.json").write_text(json.dumps(report))


def join(address):
    """As `ray.cluster_utils` adds a node. `ray start` refuses while Ray is held to loopback."""
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings = RayParams(
        gcs_address=address,
        node_ip_address="127.0.0.1",
        resources={"TPU": 0},
        num_cpus=1,
        object_store_memory=MEMORY,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
    )
    Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)


if __name__ == "__main__":
    join(sys.argv[1]) if sys.argv[1:] else main()
