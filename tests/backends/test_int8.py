import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gptclf.backends import CPU, backend_for, choose_precision
from gptclf.backends.cpu import Int8Linear
from gptclf.records.classifier import METHODS
from tests.support import random_classifier

needs_int8 = pytest.mark.skipif(not backend_for(CPU).has_int8, reason="this is no x86 CPU")
TEXT = st.lists(st.integers(1, 4), min_size=1, max_size=70).map(lambda tokens: [0, *tokens])


@needs_int8
@pytest.mark.parametrize("coarse", sorted({True, backend_for(CPU).int8_is_coarse}))
def test_the_fused_product_is_that_of_the_rounded_operands(coarse):
    torch.manual_seed(0)
    weight, bias, x = torch.randn(40, 24), torch.randn(40), torch.randn(9, 24) * torch.rand(9, 1)
    weight[3], x[4] = 0, 7
    low, high = x.aminmax(dim=1, keepdim=True)
    layer, step = Int8Linear(weight, bias, None, coarse), ((high - low) / 255).clamp(min=1e-9)
    scales = layer.scales[:, None]
    assert (scales <= weight.abs().amax(1, True) / 63 + 1e-12).all()
    rounded = (((x - low) / step).round() * step + low) @ ((weight / scales).round() * scales).T
    assert torch.allclose(layer(x), rounded + bias, atol=1e-4)  # the order of sums


@pytest.fixture(scope="module")
def heads(family):
    return [random_classifier(family.base, method) for method in ("readout", "linear", "readout")]


@pytest.fixture(scope="module")
def int8(family):
    return family.at("int8")


@needs_int8
@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 2), TEXT), min_size=1, max_size=9, unique_by=str))
def test_int8_is_near_fp32_and_no_neighbour_changes_it(family, int8, heads, asked):
    asks = [(heads[at], text) for at, text in asked]
    texts = [text for _, text in asks]
    for ask, found, exact in zip(asks, int8.logits(asks), family.logits(asks), strict=True):
        assert (found - exact).abs().max() < 0.3  # 8 bits, in a model of width 32
        if texts.count(ask[1]) == 1:
            assert torch.allclose(found, int8.logits([ask])[0], atol=1e-4)  # the heads' own sums


@needs_int8
def test_several_heads_on_one_text_answer_as_each_does_alone(int8, heads):
    asks = [(head, [0, *range(5, 30)]) for head in [*heads, heads[0]]]
    for ask, found in zip(asks, int8.logits(asks), strict=True):
        assert torch.allclose(found, int8.logits([ask])[0], atol=0.02)  # a rounding may tip over


def test_precisions_share_the_generator_and_each_has_one_backbone(engine):
    other = engine.at("bf16")
    assert (other is engine.at("bf16"), engine is engine.at("fp32")) == (True, True)
    assert other.generator is engine.generator


@needs_int8
def test_only_what_is_approved_allowed_and_untouched_runs_in_int8():
    both = ["int8", "fp32"]
    assert choose_precision("int8", both, CPU, METHODS["readout"], True) == "int8"
    for lowest, approved, method in [("bf16", both, "linear"), ("int8", [], "linear")]:
        assert choose_precision(lowest, approved, CPU, METHODS[method], True) == "fp32"
    assert choose_precision("int8", both, CPU, METHODS["lora"], True) == "fp32"


@needs_int8
@pytest.mark.parametrize(("vnni", "chosen"), [(True, "int8"), (False, "fp32")])
def test_a_trial_with_vnni_does_not_approve_coarser_rounding(monkeypatch, vnni, chosen):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: vnni)
    assert choose_precision("int8", ["int8", "fp32"], CPU, METHODS["readout"], False) == chosen


@needs_int8
def test_with_only_avx2_int8_is_used_unless_its_sums_overflow():
    """They do if the CPU has VNNI, and oneDNN has been told not to use it."""
    code = """
import torch
from gptclf.backends import CPU, CpuBackend
for vnni in False, True:
    torch.cpu._is_vnni_supported = lambda: vnni
    print(CpuBackend(CPU).has_int8)
"""
    env = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.split() == ["True", "False"]


def test_streams_keep_the_order_share_the_threads_and_give_them_back():
    before, in_streams = torch.get_num_threads(), backend_for(CPU).map
    torch.set_num_threads(2)
    try:
        found = list(in_streams(lambda n: (n, torch.get_num_threads()), range(20)))
        assert found == [(n, 1) for n in range(20)]
        for _ in in_streams(abs, range(4)):  # a host's thread that starts meanwhile gets them all
            with ThreadPoolExecutor(1) as host:
                assert host.submit(torch.get_num_threads).result() == 2
        with pytest.raises(ZeroDivisionError):
            list(in_streams(lambda n: 1 / (n - 9), range(20)))
        assert list(in_streams(lambda _: torch.get_num_threads(), range(3))) == [2] * 3
    finally:
        torch.set_num_threads(before)
