"""The keys and values of all generations, in blocks from one pool with a budget in bytes.

A full block is named by a hash of every token up to its end. A later prompt that begins with the
same tokens takes the block as it is, even after the generation that filled it has ended.
"""

import hashlib
import math
from array import array
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from gptclf.backends import backend_for, return_free_memory, upload
from gptclf.model.batch import Tokens
from gptclf.model.config import ModelConfig

BLOCK_TOKENS = 16
SCRATCH_BLOCK = 0  # which takes the writes of rows that only pad a step
FIRST_BYTES = 2**28
GROWTH = 1.5
# The pool grows to keep unused prefixes only while they take less than this share of its budget.
CACHED_SHARE = 1 / 8


@dataclass
class BlockTable:
    """What the pool holds of one sequence."""

    scope: Hashable  # sequences share blocks only with those of an equal scope, unless it is None
    blocks: list[int] = field(default_factory=list)
    names: list[bytes] = field(default_factory=list)  # of its first blocks, which are full
    length: int = 0  # the tokens whose keys and values are in them

    def slot(self, position: int) -> int:
        block, offset = divmod(position, BLOCK_TOKENS)
        return self.blocks[block] * BLOCK_TOKENS + offset

    def next_name(self, tokens: Tokens) -> bytes:
        before = self.names[-1] if self.names else repr(self.scope).encode()
        start = len(self.names) * BLOCK_TOKENS
        own = array("q", tokens[start : start + BLOCK_TOKENS])
        return hashlib.sha256(before + own.tobytes()).digest()


class KVPool:
    """It takes memory from the device only as tokens arrive, and keeps what it has taken."""

    def __init__(self, config: ModelConfig, device: torch.device, budget: int) -> None:
        self.device, self.budget = device, budget
        self.block_bytes = BLOCK_TOKENS * config.kv_size * torch.float32.itemsize
        self.max_blocks = budget // self.block_bytes
        shape = 0, BLOCK_TOKENS, 2, config.kv_heads, config.head_size
        # A tensor for each layer, so that growing never needs room for the whole pool twice.
        self.layers = [torch.empty(shape, device=device) for _ in range(config.layers)]
        self.size = 0  # blocks, without the scratch block
        self._free: list[int] = []
        self._users: Counter[int] = Counter()
        self._named: dict[bytes, int] = {}
        self._cached: dict[int, bytes] = {}  # named blocks that nobody uses, the oldest first

    @property
    def max_tokens(self) -> int:
        return self.max_blocks * BLOCK_TOKENS

    @property
    def used_bytes(self) -> int:
        return len(self._users) * self.block_bytes

    @property
    def cached_bytes(self) -> int:
        return len(self._cached) * self.block_bytes

    def reuse(self, table: BlockTable, tokens: Tokens) -> None:
        """Give a new table the blocks that already hold the start of these tokens."""
        while table.scope is not None and table.length + BLOCK_TOKENS <= len(tokens):
            name = table.next_name(tokens)
            if (block := self._named.get(name)) is None:
                return
            self._cached.pop(block, None)
            self._users[block] += 1
            table.blocks.append(block)
            table.names.append(name)
            table.length += BLOCK_TOKENS

    def reserve(self, table: BlockTable, tokens: int, spare_blocks: int = 0) -> bool:
        """Give the table room for so many tokens, if that leaves some blocks to spare."""
        needed = math.ceil(tokens / BLOCK_TOKENS) - len(table.blocks)
        if needed <= 0:
            return True
        if len(self._users) + needed + spare_blocks > self.max_blocks:
            return False
        kept = min(len(self._cached), int(self.max_blocks * CACHED_SHARE))
        self._grow(min(len(self._users) + needed + kept, self.max_blocks))
        if len(self._users) + needed > self.size:
            return False
        while len(self._free) < needed:
            block = next(iter(self._cached))
            del self._named[self._cached.pop(block)]
            self._free.append(block)
        blocks = [self._free.pop() for _ in range(needed)]
        self._users.update(blocks)
        table.blocks += blocks
        indexes = upload(blocks, self.device)
        for layer in self.layers:  # a mask hides what an earlier sequence left, unless it is NaN
            layer.index_fill_(0, indexes, 0)
        return True

    def publish(self, table: BlockTable, tokens: Tokens) -> None:
        """Name the blocks that the table has filled, so that others can find them."""
        while table.scope is not None and len(table.names) < table.length // BLOCK_TOKENS:
            name = table.next_name(tokens)
            self._named.setdefault(name, table.blocks[len(table.names)])
            table.names.append(name)

    def release(self, table: BlockTable) -> None:
        """The last blocks go first, so that a prefix is evicted from its end."""
        for at, block in reversed(list(enumerate(table.blocks))):
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if at < len(table.names) and self._named.get(table.names[at]) == block:
                    self._cached[block] = table.names[at]
                else:
                    self._free.append(block)

    def _grow(self, wanted: int) -> None:
        """Grow to at least so many blocks, or as far as the device's memory allows."""
        if wanted <= self.size:
            return
        size = max(wanted, int(self.size * GROWTH), FIRST_BYTES // self.block_bytes)
        affordable = backend_for(self.device).free_memory() * 2 // 3 // self.block_bytes
        size = min(size, self.max_blocks, self.size + affordable)
        if size <= self.size:
            return
        for at, old in enumerate(self.layers):
            self.layers[at] = old.new_empty(size + 1, *old.shape[1:])
            self.layers[at][: len(old)] = old[: size + 1]
        self._free[:0] = range(size, self.size, -1)
        grew, self.size = self.size > 0, size
        if grew:
            return_free_memory()
