"""The tasks that generation.py times, and gptclf, transformers and llama.cpp behind one interface.

Each imports its library only when it is made, so that llama.cpp's processes never load torch.
"""

import dataclasses
import inspect
import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import numpy as np

Streams = list[list[int]]


@dataclass(frozen=True)
class Task:
    streams: int
    prompt: int
    decoded: int  # after the token that the prompt gives. With none, the prompt is what is timed.

    def prompts(self, vocabulary: int, seed: str) -> Streams:
        pick = random.Random(seed)
        return [pick.choices(range(vocabulary), k=self.prompt) for _ in range(self.streams)]


ONE_STREAM = "1 stream"
TASKS = {ONE_STREAM: Task(1, 32, 64), "8 streams": Task(8, 32, 32), "prompt": Task(1, 512, 0)}


class Runner(Protocol):
    description: str
    settings: Sequence[str]

    def steps(self, prompts: Streams, count: int, setting: str) -> Iterator[Streams]:
        """Yield the greedy replies so far, from when each has one token until each has `count`."""


class Gptclf:
    settings: Sequence[str] = [""]

    def __init__(self, folder: Path) -> None:
        import gptclf
        from gptclf.backends import CPU
        from gptclf.inference.engine import Engine
        from gptclf.model.checkpoint import load_base

        base = load_base(folder)
        self.engine = Engine(base, CPU)
        self.tokenizer = dataclasses.replace(base.tokenizer, ends=[])
        self.description = f"gptclf {gptclf.__version__}"

    def steps(self, prompts: Streams, count: int, setting: str) -> Iterator[Streams]:
        from gptclf.inference.generation import Generation

        replies = [Generation(self.tokenizer, prompt, count) for prompt in prompts]
        while running := [reply for reply in replies if not reply.done]:
            self.engine.step(running)
            if all(reply.tokens for reply in replies):
                yield [reply.tokens for reply in replies]


class Transformers:
    """A bare loop over the model and its cache, which spares it the overhead of `generate`."""

    settings: Sequence[str] = [""]

    def __init__(self, folder: Path, dtype: str) -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        wanted = {"bf16": torch.bfloat16, "fp32": torch.float32}[dtype]
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=wanted)
        renamed = "cache" in inspect.signature(self.model.forward).parameters  # in later versions
        self.cache_argument = "cache" if renamed else "past_key_values"
        self.description = f"transformers {transformers.__version__}, torch {torch.__version__}"

    def steps(self, prompts: Streams, count: int, setting: str) -> Iterator[Streams]:
        import torch
        from transformers import DynamicCache

        new, chosen = torch.tensor(prompts), []
        cache = {self.cache_argument: DynamicCache(config=self.model.config)}
        for _ in range(count):
            with torch.inference_mode():
                new = self.model(new, use_cache=True, logits_to_keep=1, **cache).logits.argmax(-1)
            chosen.append(new)
            yield torch.cat(chosen, 1).tolist()


class LlamaCpp:
    """Its C API, with one batch for all sequences, as its own server decodes."""

    settings: Sequence[str] = ["flash attention off", "flash attention on"]

    def __init__(self, file: Path, threads: int) -> None:
        self.api = api = import_module("llama_cpp")
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        api.llama_backend_init()
        options = api.llama_model_default_params()
        options.n_gpu_layers = 0
        options.load_mode = api.LLAMA_LOAD_MODE_NONE  # unmapped, so that it can have huge pages
        self.model = api.llama_model_load_from_file(bytes(file), options)
        if not self.model:
            raise RuntimeError(f"llama.cpp cannot load {file}")
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))
        self.threads = threads
        self.batch = api.llama_batch_init(max(t.streams * t.prompt for t in TASKS.values()), 0, 1)
        self.contexts = {
            (streams, setting): self._context(streams, setting)
            for streams in {task.streams for task in TASKS.values()}
            for setting in self.settings
        }
        build = api.llama_print_system_info().decode().replace(" = 1 |", "").strip()
        self.description = f"llama-cpp-python {api.__version__}, {build}"

    def _context(self, streams: int, setting: str) -> Any:
        longest = max(t.prompt + t.decoded for t in TASKS.values() if t.streams == streams)
        options = self.api.llama_context_default_params()
        options.n_seq_max, options.n_ctx = streams, streams * max(longest, 256)
        options.n_threads = options.n_threads_batch = self.threads
        options.flash_attn_type = self.settings.index(setting)
        if not (context := self.api.llama_init_from_model(self.model, options)):
            raise RuntimeError(f"llama.cpp cannot make a context with {setting}")
        return context

    def steps(self, prompts: Streams, count: int, setting: str) -> Iterator[Streams]:
        api, batch, context = self.api, self.batch, self.contexts[len(prompts), setting]
        api.llama_memory_clear(api.llama_get_memory(context), False)
        replies: Streams = [[] for _ in prompts]
        for _ in range(count):
            row, last_rows = -1, []
            for stream, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
                new = reply[-1:] or prompt
                for position, token in enumerate(new, len(prompt) + len(reply) - len(new)):
                    row += 1
                    batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
                    batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
                batch.logits[row] = True
                last_rows.append(row)
            batch.n_tokens = row + 1
            if status := api.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            for reply, row in zip(replies, last_rows, strict=True):
                logits = api.llama_get_logits_ith(context, row)
                reply.append(int(np.ctypeslib.as_array(logits, [self.vocabulary]).argmax()))
            yield replies
