"""How the learner ranks find each other. They listen only on the address that Ray uses."""

import os
import socket
from contextlib import suppress
from datetime import timedelta

import psutil
import ray
import torch.distributed as dist

COLLECTIVE_TIME = timedelta(minutes=30)


def listen() -> socket.socket:
    host = ray.util.get_node_ip_address()
    if host == "127.0.0.1":  # torch would ask a name server for the name of its IPv6 form
        with suppress(OSError):
            return socket.create_server(("::1", 0), family=socket.AF_INET6)
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def join(address: tuple[str, int], listener: socket.socket | None, rank: int, size: int, device: str) -> None:
    """Rank 0 has the `listener`."""
    host = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store = dist.TCPStore(*address, size, rank == 0, master_listen_fd=listener.detach() if listener else None)
    backend = "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIME)
