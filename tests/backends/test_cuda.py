"""The CUDA path against the CPU's. The tests marked `gpu` run wherever there is a GPU."""

import copy
import gc
import random
import warnings
import weakref
from contextlib import ExitStack

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gptclf.backends import CPU, backend_for, cuda, return_free_memory
from gptclf.backends.base import Backend
from gptclf.classifiers.base import Classifier
from gptclf.inference import engine as engine_module
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation
from gptclf.inference.load import load_for_inference, stored_base
from gptclf.job import run_prepare
from gptclf.progress import SILENT
from gptclf.records.config import RunConfig
from gptclf.stages.prepare import prepare
from gptclf.store.folder import Folder
from gptclf.training.activation_cache import ActivationCache
from gptclf.training.checkpoints import Checkpoints
from gptclf.training.finetune import make_settings
from gptclf.training.loop import Loop
from tests.slow_twin import slow_logits
from tests.support import (
    METHODS,
    finish,
    random_classifier,
    run_here,
    save_rows,
    toy_rows,
    train,
    with_exits,
)
from tests.training.test_recovery import Killer

CUDA = torch.device("cuda")
gpu = pytest.mark.gpu


def texts(count, longest):
    pick = random.Random(0)
    return [[0, *pick.choices(range(1, 600), k=pick.randint(1, longest))] for _ in range(count)]


@pytest.fixture
def fast_kernels(monkeypatch):
    monkeypatch.setenv("GPTCLF_TUNED_CUDA", "1")
    backend_for.cache_clear()
    yield
    backend_for.cache_clear()


@pytest.fixture
def captured(monkeypatch, either_kernels):
    """Gets an entry for each graph that is captured."""
    found, real = [], cuda.CudaGraphs._capture
    monkeypatch.setattr(cuda.CudaGraphs, "_capture", lambda *a: found.append(1) or real(*a))
    return found


@pytest.fixture(params=["plain", "tuned"])
def either_kernels(request):
    """The tests ignore the shell's GPTCLF_TUNED_CUDA, so this runs one with and without it."""
    if request.param == "tuned":
        request.getfixturevalue("fast_kernels")


def new_loop(engine, method, rows):
    classifier = random_classifier(engine.base, method).train()
    classifier.with_autocast(engine.device, engine.dtype)
    cache = ActivationCache(engine.backbone, texts(len(rows), 9), classifier.needs, rows)
    targets = torch.ones(len(rows), 3, dtype=torch.bool, device=engine.device)
    return Loop(classifier, cache, targets, make_settings(RunConfig(), len(rows)), SILENT)


@gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 5e-3), (torch.bfloat16, 0.25)])
def test_every_kind_of_batch_answers_as_the_slow_twin_does(family, captured, dtype, tolerance):
    """bf16 keeps 8 bits, in a width of 32. There the exits are left out, as their ramp is steep."""
    heads = [random_classifier(family.base, method) for method in METHODS]
    heads.append(random_classifier(family.base, "readout", rank=3))
    for head in heads[:2] if dtype == torch.float32 else ():
        with_exits(family, head)
    engine = Engine(family.base, CUDA, dtype)
    served = [copy.deepcopy(head).for_inference(CUDA, dtype) for head in heads]
    batches = [[(at, text)] for at in range(len(heads)) for text in texts(8, 30)]
    batches += [[(at, text) for at in range(len(heads))] for text in texts(6, 10)]
    batches += [[(at % len(heads), text) for at, text in enumerate(texts(40, 200))]]
    for batch in batches:
        expected = [slow_logits(family.base, heads[at], text) for at, text in batch]
        found = engine.logits([(served[at], text) for at, text in batch])
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)
    assert bool(captured) == backend_for(CUDA).fast_kernels


@gpu
@pytest.mark.usefixtures("either_kernels")
def test_generation_gives_the_cpus_tokens_even_where_the_host_chose_tf32(family, hasty_host):
    def replies(engine):
        tokenizer = engine.base.tokenizer
        running = [Generation(tokenizer, text, 20 + 9 * n) for n, text in enumerate(texts(5, 99))]
        while unfinished := [one for one in running if not one.done]:
            engine.step(unfinished, 64)
        return [one.tokens for one in running]

    assert replies(Engine(family.base, CUDA)) == replies(family)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


@gpu
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 2e-2)])
def test_steps_train_as_the_cpu_does(tiny, captured, monkeypatch, method, dtype, tolerance):
    monkeypatch.setattr(Classifier, "dropout", 0.0)  # each device draws its own
    here = train(Engine(tiny, CPU, torch.float32), method=method, epochs=4)[1]
    there = train(Engine(tiny, CUDA, dtype), method=method, epochs=4)[1]
    for ours, theirs in zip(there.epochs, here.epochs, strict=True):
        assert ours.train_loss == pytest.approx(theirs.train_loss, abs=tolerance)
    assert bool(captured) == backend_for(CUDA).fast_kernels


@gpu
@pytest.mark.usefixtures("either_kernels")
def test_a_resumed_run_ends_where_an_unbroken_one_does(tiny, tmp_path):
    engine, saved = Engine(tiny, CUDA, torch.float32), Checkpoints(Folder(tmp_path), "run", SILENT)
    before = torch.cuda.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        train(engine, None, Killer("Epoch 3/3", 3), saved, epochs=3)
    resumed, unbroken = train(engine, checkpoints=saved, epochs=3)[1], train(engine, epochs=3)[1]
    assert resumed.resumed_at == 10
    # Padding for a graph changes which numbers dropout draws.
    assert resumed.epochs[-1].train_loss == pytest.approx(unbroken.epochs[-1].train_loss, abs=0.05)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@gpu
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("either_kernels")
def test_the_main_job_passes_the_gate_and_serves_on_either_device(job, tmp_path, method):
    more = {"data": save_rows(tmp_path / "many.csv", toy_rows(400)), "max_exit_cost": 0.05}
    if method in METHODS[2:]:
        more |= {"on_forgetting": "route", "mix": 0.05, "lr": 3e-3}
    store, version = run_here(job, device="cuda", method=method, **more)
    manifest, report = version.manifest(), version.latest_report()
    assert (report.passed, "CUDA" in report.device) == (True, True)
    assert bool(manifest.spec.exits) == (method in METHODS[:2])
    for device in (CPU, CUDA):
        assert load_for_inference(
            version, manifest, Engine(stored_base(store, manifest.base), device)
        )


@gpu
@pytest.mark.usefixtures("either_kernels")
def test_preparing_leaves_no_copy_of_the_base_on_the_gpu(job):
    prepare(RunConfig(**job | {"device": "cuda", "store": job["store"] + "-first"}))
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    prepare(RunConfig(**job | {"device": "cuda"}))
    return_free_memory()
    assert torch.cuda.memory_allocated() <= before[0]
    assert torch.cuda.memory_reserved() <= before[1]


class OuterProducts(TorchDispatchMode):
    """torch 2.13 sends a CUDA `bmm` whose inner size is 1 to Triton, which needs a C compiler."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation is torch.ops.aten.bmm.default and args[0].shape[2] == 1
        return operation(*args, **kwargs or {})


@gpu
def test_no_kernel_needs_a_c_compiler_or_a_cudnn_plan(family, fast_kernels):
    engine, rows = Engine(family.base, CUDA), torch.arange(8)
    heads = [random_classifier(family.base, "readout", rank=r).to(CUDA) for r in (1, 1)]
    with profile(activities=[ProfilerActivity.CPU]) as seen, OuterProducts() as outer:
        for method in METHODS:
            new_loop(engine, method, rows)._step(rows)
        engine.logits([(head, text) for head in heads for text in texts(3, 9)])
        finish(engine, Generation(family.base.tokenizer, [0], 3))
    names = {event.key for event in seen.key_averages()}
    assert "aten::_flash_attention_forward" in names
    assert (outer.count, [name for name in names if "cudnn" in name]) == (0, [])


@gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_step_never_waits_for_the_gpu(tiny, method, fast_kernels):
    rows = torch.arange(8)
    loop = new_loop(Engine(tiny, CUDA), method, rows)
    loop.cache.fill(ExitStack(), SILENT)
    for _ in range(cuda.PLAIN_CALLS + 1):  # capturing a graph does wait
        loop._step(rows)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        loop._step(rows)
        torch.cuda.set_sync_debug_mode("default")
    assert not [one for one in caught if "called a synchronizing" in str(one.message)]


@gpu
def test_only_so_many_shapes_are_captured_or_counted(monkeypatch, fast_kernels):
    monkeypatch.setattr(cuda, "MAX_GRAPHS", 2)
    monkeypatch.setattr(cuda, "_MAX_COUNTED_SHAPES", 3)
    total = backend_for(CUDA).graphed(torch.sum)
    sizes = [(size, n) for size in range(1, 7) for n in range(4)]
    found = [int(total(torch.full([size], n, device=CUDA))) for size, n in sizes]
    assert found == [size * n for size, n in sizes]
    assert (len(total.graphs), len(total._calls) <= 3) == (2, True)


@pytest.mark.parametrize("method", METHODS)
def test_padding_for_a_graph_changes_no_step_and_no_answer(tiny, monkeypatch, method):
    """This needs no GPU: the padded inputs go to the plain function."""
    monkeypatch.setattr(Classifier, "dropout", 0.0)  # its draws depend on the padding
    plain = train(Engine(tiny, CPU, torch.float32), method=method, epochs=4)
    monkeypatch.setattr(Backend, "graphed", lambda self, function: function)
    monkeypatch.setattr(Backend, "max_graphed_rows", 256)
    monkeypatch.setattr(type(backend_for(CPU)), "padded_rows", cuda.CudaBackend.padded_rows)
    engine = Engine(tiny, CPU, torch.float32)
    for ours, theirs in zip(
        train(engine, method=method, epochs=4)[1].epochs, plain[1].epochs, strict=True
    ):
        assert ours.train_loss == pytest.approx(theirs.train_loss, abs=1e-4)  # the order of sums
    for text in texts(4, 30):
        expected = slow_logits(tiny, plain[0], text)
        (found,) = engine.outputs([(plain[0], text)])
        torch.testing.assert_close(found.own_logits, expected, atol=1e-3, rtol=0)


def test_graphs_and_flash_attention_wait_to_be_asked_for(monkeypatch):
    q, kv = torch.randn(3, 2, 8).bfloat16(), torch.randn(3, 2, 2, 8).bfloat16()
    plain = cuda.CudaBackend(CPU)
    assert (plain.graphed(sum), plain.padded_rows(3)) == (None, 3)
    assert plain.causal_attention(q, kv, torch.tensor([0, 3]), [(1, 3)], 0).shape == q.shape
    monkeypatch.setenv("GPTCLF_TUNED_CUDA", "1")
    asked = cuda.CudaBackend(CPU)
    assert (type(asked.graphed(sum)), asked.padded_rows(3)) == (cuda.CudaGraphs, 16)


def test_a_classifiers_graphs_go_with_it_without_the_cycle_collector(tiny, monkeypatch):
    monkeypatch.setattr(Backend, "graphed", lambda self, function: cuda.CudaGraphs(function))
    engine, head = Engine(tiny, CPU), random_classifier(tiny, "readout")
    gc.disable()
    try:
        graphs = weakref.ref(engine._pass_for({head})._graphed_run)
        assert graphs()
        del head
        assert graphs() is None
    finally:
        gc.enable()


class NoWaiting(TorchDispatchMode):
    """On the meta device, reading a value fails by itself. This also refuses blocking uploads."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = [t for t in tree_leaves((args, kwargs)) if torch.is_tensor(t) and t.dim()]
        if any(t.is_cpu for t in given) and torch.is_tensor(result) and result.is_meta:
            assert (kwargs or {}).get("non_blocking"), operation
        return result


@pytest.mark.parametrize("method", METHODS)
def test_computing_gradients_never_reads_from_the_device(tiny, method):
    meta, rows = torch.device("meta"), torch.arange(8)
    loop = new_loop(Engine(tiny, meta, torch.bfloat16), method, rows)
    with NoWaiting():
        assert loop._accumulate_gradients(rows).is_meta
        with pytest.raises(AssertionError):
            rows.to(meta)


@pytest.mark.parametrize("queries", [1, 7])
@pytest.mark.parametrize("how", ["causal", "masked", "whole"])
def test_cudas_way_of_calling_attention_gives_the_plain_result_without_cudnn(
    queries, how, monkeypatch
):
    torch.manual_seed(0)
    keys = queries if how == "causal" else 9
    q, k, v = torch.randn(2, 4, queries, 8), *torch.randn(2, 2, 2, keys, 8)
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(2) if how == "masked" else None
    expected = Backend(CPU).attention(q, k, v, mask, how == "causal")
    attention = cuda.CudaBackend(CPU).attention
    torch.testing.assert_close(attention(q, k, v, mask, how == "causal"), expected)

    real, cudnn = cuda.F.scaled_dot_product_attention, []
    monkeypatch.setattr(
        cuda.F,
        "scaled_dot_product_attention",
        lambda *a, **k: cudnn.append(torch.backends.cuda.cudnn_sdp_enabled()) or real(*a, **k),
    )
    attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), mask, how == "causal")
    assert (cudnn, torch.backends.cuda.cudnn_sdp_enabled()) == ([False], True)


@pytest.mark.parametrize("method", METHODS)
def test_no_step_has_the_matmul_for_which_cuda_needs_a_c_compiler(family, method):
    rows = torch.arange(8)
    with OuterProducts() as outer:
        new_loop(family, method, rows)._step(rows)
        assert outer.count == 0
        torch.ones(2, 3, 1) @ torch.ones(2, 1, 3)
    assert outer.count == 1


def test_the_model_that_recorded_a_baseline_is_gone_before_memory_is_returned(job, monkeypatch):
    models, alive, real = [], [], engine_module.frozen
    monkeypatch.setattr(
        engine_module, "frozen", lambda *a: models.append(weakref.ref(m := real(*a))) or m
    )
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: alive.append([m() for m in models]))
    run_prepare(RunConfig(**job))
    assert alive[-1] == [None]
