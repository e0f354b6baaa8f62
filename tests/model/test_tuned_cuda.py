"""The tuned CUDA path on a CPU, with stand-ins for its two kernels. They prove only its logic."""

import random
from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gptclf.config import RunConfig
from gptclf.inference.engine import Engine
from gptclf.model import decoding, device, graphs, packing
from gptclf.model.classifier import Classifier
from gptclf.model.device import CPU, TUNED_CUDA, tuned
from gptclf.model.generation import Generation
from gptclf.model.graphs import Graphs
from gptclf.model.riders import Riders, stack_adapters
from gptclf.progress import SILENT
from gptclf.training.cache import frozen_work
from gptclf.training.loop import Loop
from gptclf.training.methods import make_settings
from tests import replay
from tests.support import METHODS, finish, random_classifier, train, with_exits


@contextmanager
def tuned_on_cpu(least_replays):
    recordings = []

    def record(work, earlier):
        found = replay.record(work, earlier)
        recordings.append(earlier[-1])
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(TUNED_CUDA, "1")
        patch.setattr(device, "TUNABLE", "cpu")
        patch.setattr(graphs, "record", record)
        patch.setattr(varlen, "varlen_attn", replay.plain_varlen)
        yield recordings
    assert sum(one.replays - 1 for one in recordings) >= least_replays


def texts(count, longest):
    pick = random.Random(0)
    return [[0, *pick.choices(range(1, 600), k=pick.randint(1, longest))] for _ in range(count)]


def test_it_is_off_unless_asked_for_and_then_only_on_cuda(monkeypatch):
    monkeypatch.delenv(TUNED_CUDA, raising=False)
    assert not tuned(torch.device("cuda"))
    monkeypatch.setenv(TUNED_CUDA, "1")
    assert (tuned(torch.device("cuda")), tuned(CPU)) == (True, False)


def test_the_stand_in_catches_what_a_real_graph_would_get_wrong():
    with tuned_on_cpu(0):
        looks, bakes = Graphs(lambda x: x * x.item()), Graphs(lambda x: x * x.tolist()[0])
        assert [int(bakes(torch.tensor([n]))) for n in range(1, 5)] == [1, 4, 9, 12]
        with pytest.raises(AssertionError, match="_local_scalar_dense"):
            [looks(torch.ones(1)) for _ in range(3)]


def test_only_so_many_shapes_are_recorded_or_counted(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    monkeypatch.setattr(graphs, "_MOST_SHAPES", 3)
    with tuned_on_cpu(2) as recordings:
        total = Graphs(torch.sum)
        found = [int(total(torch.full([size], n))) for size in range(1, 7) for n in range(4)]
    assert found == [size * n for size in range(1, 7) for n in range(4)]
    assert (len(recordings), len(total._calls) <= 3) == (2, True)


def test_replayed_small_batches_answer_as_plain_ones(family):
    heads = [with_exits(family, random_classifier(family.base, m)) for m in ("readout", "linear")]
    heads.append(random_classifier(family.base, "readout", rank=3))
    batches = [[(head, text)] for head in heads for text in texts(12, 30)]
    batches += [[(head, text) for head in heads] for text in texts(8, 10)]
    expected = [family.logits(batch) for batch in batches]
    with tuned_on_cpu(10):
        engine = Engine(family.base, CPU, torch.float32)
        found = [engine.logits(batch) for batch in batches]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)  # the order of sums


def test_one_call_for_lines_of_all_lengths_answers_as_groups_do(family, monkeypatch):
    head, calls = random_classifier(family.base, "readout"), []
    asks = [(head, text) for text in texts(20, 60)]
    expected = Engine(family.base, CPU, torch.bfloat16).logits(asks)
    with tuned_on_cpu(0), monkeypatch.context() as patch:
        patch.setattr(
            varlen, "varlen_attn", lambda *a, **k: calls.append(1) or replay.plain_varlen(*a, **k)
        )
        found = Engine(family.base, CPU, torch.bfloat16).logits(asks)
    assert len(calls) == family.base.model.shape.layers
    torch.testing.assert_close(found, expected, atol=0.15, rtol=0)  # bf16, in a width of 32


def test_a_gpus_way_with_several_adapters_equals_a_cpus(tiny):
    heads = [random_classifier(tiny, "readout", rank=rank) for rank in (3, 8)]
    riders = Riders(torch.tensor([1, 1, 0]), None, fixed_order=False)
    riders.factors, x = stack_adapters(heads, torch.float32)[0], torch.randn(9, 32)
    expected = riders("qkv", tiny.model.block(0).qkv, x)
    riders.by_bags = False
    torch.testing.assert_close(riders("qkv", tiny.model.block(0).qkv, x), expected)


def test_replayed_decoding_gives_the_same_tokens(family, monkeypatch):
    def replies(engine):
        tokenizer = engine.base.tokenizer
        running = [Generation(tokenizer, text, 20 + 9 * n) for n, text in enumerate(texts(3, 9))]
        finish(engine, *running)
        return [one.tokens for one in running]

    expected = replies(family)
    monkeypatch.setattr(decoding, "MOST_TOKENS", 64)  # so that some steps are too large for it
    with tuned_on_cpu(3):
        assert replies(Engine(family.base, CPU)) == expected


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_replayed_steps_train_as_plain_ones(tiny, monkeypatch, method, precision):
    monkeypatch.setattr(Classifier, "dropout", 0.0)  # its draws depend on the padding
    engine = Engine(tiny, CPU, precision)
    plain = train(engine, method=method, epochs=4)[1]
    with tuned_on_cpu(4):
        replayed = train(engine, method=method, epochs=4)[1]
    for ours, theirs in zip(replayed.epochs, plain.epochs, strict=True):
        tolerance = 1e-4 if precision == torch.float32 else 1e-2  # the order of sums; 8 bits
        assert ours.train_loss == pytest.approx(theirs.train_loss, abs=tolerance)


class NoWaiting(TorchDispatchMode):
    """On the meta device, reading a value fails by itself. This also refuses blocking uploads."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and t.dim()]
        if any(t.is_cpu for t in given) and torch.is_tensor(result) and result.is_meta:
            assert (kwargs or {}).get("non_blocking"), operation
        return result


@pytest.mark.parametrize("method", METHODS)
def test_a_step_never_waits_for_the_device(engine, monkeypatch, method):
    meta, rows = torch.device("meta"), torch.arange(8)
    monkeypatch.setitem(packing.TOKENS_PER_PASS, "meta", 2048)
    classifier = random_classifier(engine.base, method).train()
    with ExitStack() as cleanup:
        work = frozen_work(engine.trunk, texts(8, 9), classifier.needs, rows, 2, cleanup, SILENT)
    work.trunk, work._pooled = (
        Engine(engine.base, meta, torch.bfloat16).trunk,
        work._pooled.to(meta),
    )
    for shelf in (work.kv, work.hidden, work.features) if hasattr(work, "kv") else ():
        shelf.whole = shelf.whole.to(meta)
    targets = torch.ones(8, 3, dtype=torch.bool, device=meta)
    loop = Loop(classifier.to(meta), work, targets, make_settings(RunConfig(), 8), SILENT)
    monkeypatch.setattr(loop.optimizer, "step", lambda: None)  # its fused kernel has no meta form
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_, **__: None)  # nor has this
    with NoWaiting():
        assert loop._step(rows).is_meta
        with pytest.raises(AssertionError):
            rows.to(meta)
