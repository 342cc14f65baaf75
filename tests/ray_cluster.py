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


def main():
    assert os.getpid() == 1, "every process must end with this one"
    assert not any(state.isup for state in psutil.net_if_stats().values()), "needs a new network"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))

    import ray

    memory = 100_000_000
    head = ray.init(
        address="local",
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        resources={"TPU": 0},
        num_cpus=1,
        object_store_memory=memory,
    )
    address = head.address_info["gcs_address"]
    # The second node has a folder named "private" of its own.
    Path("private").mkdir()
    start = (
        f"mount -t tmpfs none private && {Path(sys.executable).with_name('ray')} start "
        f"--address {address} --node-ip-address 127.0.0.1 --resources '{{\"TPU\": 0}}' "
        f"--num-cpus 1 --object-store-memory {memory}"
    )
    subprocess.check_call(["unshare", "--mount", "sh", "-c", start])
    report = {"nodes": sum(node["Alive"] for node in ray.nodes())}
    for out in ("private", "shared"):
        command = [sys.executable, "-m", "trl_agents", "sweep", "s.toml", "--ray", address]
        done = subprocess.run([*command, "--out", out], capture_output=True, text=True)
        print(done.stdout, done.stderr)
        report[out] = done.returncode, done.stderr
    Path("report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()
