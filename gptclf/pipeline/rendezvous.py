"""Joins Ray Train's workers into a team.

Ray's TorchTrainer would listen on every interface, even for one worker on a laptop. This listens
only on the address by which Ray knows the node.
"""

import os
import socket
from datetime import timedelta

import psutil
import ray
import torch.distributed as dist
from ray.train import get_context
from ray.train.collective import broadcast_from_rank_zero

from gptclf.training.distributed import ONE_WORKER, WorkerGroup

# The others wait while the leader runs the suite. A death is noticed at once, by Ray.
_PATIENCE = timedelta(hours=2)


def join_team(*, cuda: bool) -> WorkerGroup:
    rank, size = get_context().get_world_rank(), get_context().get_world_size()
    if size == 1:
        return ONE_WORKER
    address = ray.util.get_node_ip_address()
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", _interface(address))
    port, listener = 0, None
    if rank == 0:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        server = socket.create_server((address, 0), family=family)
        port, listener = server.getsockname()[1], server.detach()
    host, port = broadcast_from_rank_zero((address, port))
    store = dist.TCPStore(  # type: ignore[attr-defined]
        host, port, size, rank == 0, master_listen_fd=listener, use_libuv=False
    )
    backend = "cpu:gloo,cuda:nccl" if cuda else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    return WorkerGroup(dist.group.WORLD)


def _interface(address: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, own in interfaces if address in (a.address for a in own)), "lo")
