"""What a worker or a serving replica asks of the connected Ray."""

import psutil
import ray
import torch

from gptclf.config import Device
from gptclf.errors import GptclfError, InputError


def worker_resources(device: Device) -> dict[str, float]:
    """The roomiest node's cores, and a GPU if a node has one.

    Ray waits for ever for what no node has, so this asks only for what exists.
    """
    nodes = [n["Resources"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
    if not nodes:
        raise GptclfError("no node of the Ray cluster offers a CPU to work on")
    with_gpu = [node for node in nodes if node.get("GPU") and device != "cpu"]
    if device == "cuda" and not with_gpu:
        raise InputError("the device 'cuda' was asked for, but no CUDA device is available")
    roomiest = max(node["CPU"] for node in with_gpu or nodes)
    cpus = max(1, int(min(roomiest, ray.available_resources().get("CPU", 0))))
    return {"CPU": cpus, "GPU": 1} if with_gpu else {"CPU": cpus}


def use_threads(cpus: int) -> None:
    """One thread for each physical core: a core's second thread only slows matrix products."""
    torch.set_num_threads(max(1, min(cpus, psutil.cpu_count(logical=False) or cpus)))
