"""A stand-in for a GPU: real values in the CPU's memory, behind tensors that claim another device.

It counts the bytes that the device holds, and refuses what CUDA refuses: an operation on tensors
of both devices. It runs `CudaBackend`'s own code, but no CUDA kernel, and it times nothing.

A *hollow* device keeps only the shapes of large tensors, and reads them as ones. Its results mean
nothing, but it counts the bytes of a model of any size.
"""

import weakref
from contextlib import contextmanager
from importlib import import_module

import pytest
import torch
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from gptclf import backends
from gptclf.backends.cuda import CudaBackend

DEVICE = torch.device("meta")
aten = torch.ops.aten
# CUDA takes indexes from the host, and copies in both directions.
_MAY_MIX = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten.copy_.default}
# These can make a large tensor from small ones.
_GROWING = {aten.mm.default, aten.bmm.default, aten.addmm.default, aten.new_empty.default}
_HOLLOW_FROM = 50_000  # values


class Memory:
    def __init__(self, total, hollow):
        self.hollow = hollow
        self.total, self.now, self.peak, self._sizes = total, 0, 0, {}

    def hold(self, storage):
        if (key := storage._cdata) not in self._sizes:
            self._sizes[key] = storage.nbytes()
            weakref.finalize(storage, self._drop, key)
            self.now += storage.nbytes()
            self.peak = max(self.peak, self.now)
            if self.now > self.total:
                raise torch.OutOfMemoryError("the simulated device is full")

    def _drop(self, key):
        self.now -= self._sizes.pop(key)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    memory: Memory

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, values.shape, **layout, dtype=values.dtype, device=DEVICE
        )
        self.host = values
        cls.memory.hold(values.untyped_storage())
        return self

    def __repr__(self):
        return f"OnDevice({self.host})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return (
            torch.nn.Parameter(copy, self.requires_grad)
            if isinstance(self, torch.nn.Parameter)
            else copy
        )

    def __setitem__(self, index, value):  # for `meta`, torch would drop a number's value
        super().__setitem__(
            index,
            torch.as_tensor(value, dtype=self.dtype) if isinstance(value, int | float) else value,
        )

    def tolist(self):
        return self.host.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _run(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    there = {id(one.host): one for one in tensors if isinstance(one, OnDevice)}
    target = kwargs.get("device")
    lands_there = bool(there) if target is None else torch.device(target) == DEVICE
    only_shapes = any(one.is_meta and not isinstance(one, OnDevice) for one in tensors)
    if not there and (only_shapes or not lands_there):
        return operation(*args, **kwargs)
    if operation in _MAY_MIX:
        lands_there = isinstance(args[0], OnDevice)
        assert lands_there or operation is aten.copy_.default, (
            "a host tensor, indexed from the device"
        )
    elif there:
        assert all(isinstance(one, OnDevice) or not one.dim() for one in tensors), operation
    args, kwargs = tree_map(lambda x: x.host if isinstance(x, OnDevice) else x, (args, kwargs))
    if target is not None:
        kwargs["device"] = torch.device("cpu")
    result = (_hollow if OnDevice.memory.hollow else _real)(operation, args, kwargs, lands_there)

    def wrapped(value):
        if not isinstance(value, torch.Tensor):
            return value
        if operation._schema.is_mutable and id(value) in there:
            return there[id(value)]
        return OnDevice(value)

    return tree_map(wrapped, result) if lands_there else result


def _real(operation, args, kwargs, lands_there=True):
    if operation is aten.mm.dtype:  # which only CUDA has. It multiplies exactly, and sums in fp32
        return args[0].float() @ args[1].float()
    return operation(*args, **kwargs)


def _hollow(operation, args, kwargs, lands_there):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if operation._schema.is_mutable and any(one.is_meta for one in tensors):
        return kwargs.get("out", args[0]) if operation._schema.returns else None
    if (
        not any(one.is_meta for one in tensors)
        and (operation.is_view or "device" not in kwargs)
        and operation not in _GROWING
    ):
        return _real(operation, args, kwargs)
    shapes, more = tree_map_only(torch.Tensor, lambda one: one.to("meta"), (args, kwargs))
    result = _real(operation, shapes, more | ({"device": "meta"} if "device" in kwargs else {}))
    if operation.is_view:
        return result
    is_small = all(one.numel() < _HOLLOW_FROM for one in tree_leaves(result) if one is not None)
    if is_small and not any(one.is_meta for one in tensors):
        return _real(operation, args, kwargs)

    def filled(one):
        if lands_there and one.numel() >= _HOLLOW_FROM:
            return one
        return torch.empty_like(one, device="cpu").fill_(1)

    return tree_map_only(torch.Tensor, filled, result)


class SimulatedBackend(CudaBackend):
    has_bf16 = True

    def describe(self):
        return "CUDA (simulated)"

    def upload(self, tensor):
        return tensor.to(self.device)

    def free_memory(self):
        return OnDevice.memory.total - OnDevice.memory.now

    def rng_state(self):
        return torch.get_rng_state()

    def set_rng_state(self, state):
        torch.set_rng_state(state)

    @contextmanager
    def seeded(self, seed):
        with backends.backend_for(backends.CPU).seeded(seed):
            yield


@contextmanager
def simulated_device(total=2**30, hollow=False):
    """Within this, `DEVICE` holds `total` bytes and is what "auto" chooses. Yield its `Memory`."""
    OnDevice.memory = Memory(total, hollow)
    plain_tensor, clip = torch.tensor, torch.nn.utils.clip_grad_norm_
    on_default_device = _device.DeviceContext.__torch_function__

    def tensor(values, *args, device=None, **kwargs):  # torch would keep only the shape
        made = plain_tensor(values, *args, **kwargs)
        return made if device is None else made.to(device)

    def on_real_meta(*args, **kwargs):  # `with torch.device("meta")` still builds only shapes
        with _disable_current_modes():
            return on_default_device(*args, **kwargs)

    torch.__future__.set_overwrite_module_params_on_conversion(True)
    backends.backend_for.cache_clear()
    try:
        with pytest.MonkeyPatch.context() as patch, _Mode():
            patch.setitem(backends.BACKENDS, DEVICE.type, SimulatedBackend)
            patch.setattr(backends, "CUDA", DEVICE)
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
            patch.setattr(torch, "tensor", tensor)
            patch.setattr(_device.DeviceContext, "__torch_function__", on_real_meta)
            patch.setattr(torch._C, "_InferenceMode", lambda _: torch.no_grad())  # for subclasses
            patch.setattr(
                import_module("torch.optim.adam"),
                "_device_dtype_check_for_fused",
                lambda *a, **k: None,
            )
            patch.setattr(torch.nn.utils, "clip_grad_norm_", lambda p, most, foreach: clip(p, most))
            yield OnDevice.memory
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
        backends.backend_for.cache_clear()
