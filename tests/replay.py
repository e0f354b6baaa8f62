"""A CPU's stand-ins for CUDA graphs and flash attention, with the same rules."""

import inspect
from itertools import pairwise

import torch
from torch.nn import functional as F
from torch.nn.attention.varlen import varlen_attn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# These read a tensor's values or bring in new ones, and a graph can do neither.
FORBIDDEN = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "_unique2", "lift_fresh"}
SIGNATURE = inspect.signature(varlen_attn)


class Recording(TorchDispatchMode):
    """Repeats the recorded operations on the very same tensors, and none of the Python."""

    def __init__(self):
        super().__init__()
        self.operations, self.replays = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert operation.overloadpacket.__name__ not in FORBIDDEN, operation
        result = operation(*args, **kwargs or {})
        self.operations.append((operation, args, kwargs or {}, tree_leaves(result)))
        return result

    @torch.inference_mode()
    def replay(self):
        self.replays += 1
        if self.replays == 1:  # unlike CUDA, it did the work as it recorded
            return
        for operation, args, kwargs, results in self.operations:
            for old, new in zip(results, tree_leaves(operation(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record(work, earlier):
    with Recording() as recording:
        result = work()
    earlier.append(recording)
    return recording.replay, result


def plain_varlen(*args, **kwargs):
    given = SIGNATURE.bind(*args, **kwargs)
    given.apply_defaults()
    q, k, v, starts, key_starts, longest, _ = given.args
    assert (q.shape, starts.dtype, starts.tolist()) == (k.shape, torch.int32, key_starts.tolist())
    assert (starts[-1], starts.diff().max()) == (len(q), longest)
    causal = {(-1, -1): False, (-1, 0): True}[given.kwargs["window_size"]]
    lines = ([t[a:b].transpose(0, 1) for t in (q, k, v)] for a, b in pairwise(starts.tolist()))
    parts = [F.scaled_dot_product_attention(*line, is_causal=causal) for line in lines]
    return torch.cat(parts, 1).transpose(0, 1)
