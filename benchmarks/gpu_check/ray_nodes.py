"""Run a Ray cluster of two nodes on this machine, which share its GPU, until killed.

NCCL refuses two ranks with the same host hash and GPU. Each node has its own NCCL_HOSTID, so NCCL
treats the nodes as two hosts and connects their ranks through sockets.
"""

import argparse
import os
import signal
from pathlib import Path

from ray.cluster_utils import Cluster

NODE_COUNT = 2
OBJECT_STORE_BYTES = 200_000_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address_file", type=Path, help="receives the address once both nodes run")
    parser.add_argument("--gpus-per-node", type=int, required=True)
    options = parser.parse_args()
    cluster = Cluster()
    for index in range(NODE_COUNT):
        os.environ["NCCL_HOSTID"] = f"capsnet-node-{index}"
        cluster.add_node(
            num_cpus=1,
            num_gpus=options.gpus_per_node,
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
        )
    partial_file = options.address_file.with_suffix(".partial")
    partial_file.write_text(cluster.address)
    partial_file.rename(options.address_file)
    signal.pause()


if __name__ == "__main__":
    main()
