import json
import shutil

import pytest
import torch
from junitparser import JUnitXml
from safetensors.torch import load_file, save_file

from gptclf.errors import InputError
from gptclf.gate.baseline import finish
from gptclf.gate.corpus import PARTS, ScoredPassage, judge_slice
from gptclf.gate.suite import Passage, load_suite, stored_suite
from gptclf.inference.generation import Generation
from gptclf.records.gate import PassageScore
from tests.support import reference_model, run_here

TEXT = "Good luck with the prize tonight, and see you at home tomorrow. " * 3


@pytest.mark.parametrize("context", ["", "Thanks, that was lovely. ", "call me now " * 400])
def test_a_passages_loss_is_transformers_on_its_text_alone(family, family_folder, context):
    scored = ScoredPassage(family.base, Passage(context=context, text=TEXT))
    finish([scored], family.step)
    tokens, count = torch.tensor(scored.prompt), len(scored.scored)
    logits = reference_model(family_folder)(tokens[None]).logits[0, :-1]
    expected = torch.nn.functional.cross_entropy(logits[-count:], tokens[-count:], reduction="sum")
    assert sum(scored.losses()) == pytest.approx(expected.item(), rel=1e-4)
    assert TEXT[1:].endswith(family.base.tokenizer.decode(scored.scored[1:]))


@pytest.mark.parametrize(
    ("after", "rounded", "failed"),
    [
        ([13] * PARTS, 121, True),
        ([10.1] * PARTS, 120, False),  # too small to matter
        ([13] * PARTS, 160, False),  # rounding does as much
        ([40] + [9.5] * (PARTS - 1), 120, False),  # one part decides it, so it is uncertain
        ([1e6] + [10] * (PARTS - 1), 120, True),  # not finite
        ([7] * PARTS, 120, False),
    ],
)
def test_a_slice_fails_on_a_material_rise_beyond_uncertainty_and_rounding(after, rounded, failed):
    before = PassageScore(passage="", losses=[10] * PARTS, rounded=[rounded])
    assert judge_slice([before], [after]).failed == failed


def test_damage_to_late_positions_is_named_though_every_case_passes(
    gptclf, engine, tiny_folder, suite_folder, tmp_path
):
    file = shutil.copytree(tiny_folder, tmp_path / "tuned") / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["transformer.wpe.weight"][100:] = 50 * weights["transformer.wte.weight"][599]
    save_file(weights, file)
    tokenizer = engine.base.tokenizer
    reply = Generation(tokenizer, tokenizer.encode(TEXT * 3), 60)
    finish([reply], engine.step)
    likely = reply.text  # a random model finds all other text about as unlikely
    (tmp_path / "late.jsonl").write_text(json.dumps({"context": TEXT * 3, "text": likely}))
    (tmp_path / "prompts.txt").write_text(f"{TEXT}\r\n\r\nCall me\r\nCall me\r\n")
    options = ["--base", tiny_folder, "--suite", suite_folder, "--json"]
    options += ["--cases", "late.jsonl", "--cases", "prompts.txt"]
    code, output, said = gptclf("gate", "--checkpoint", file.parent, *options)
    found = json.loads(output)["forgetting"]
    assert (code, found["differences"], "loss rises on late by" in said) == (3, [], True)
    assert {name: own["failed"] for name, own in found["slices"].items()} == {
        "late": True,
        "prompts": False,
    }
    junit = JUnitXml.fromfile(str(tmp_path / "gptclf-report/junit.xml"))
    assert {case.name for suite in junit for case in suite if case.is_failure} == {
        "decision",
        "late",
    }
    assert "<td>late</td>" in (tmp_path / "gptclf-report/report.html").read_text()


def test_a_run_stores_the_users_passages_and_scores_each_checkpoint_on_them(job, tmp_path):
    (tmp_path / "prompts.TXT").write_text(TEXT)
    store, version = run_here(job, method="lora", lr=1e-6, cases=[tmp_path / "prompts.TXT"])
    assert [one.text for one in stored_suite(store, version.plan().suite).passages] == [
        TEXT.strip()
    ]
    assert len(store.baseline(version.plan().baseline).passages) == 1
    assert version.latest_report().forgetting.slices["prompts"].failed is False


def test_only_the_built_in_suite_is_widened_and_it_survives_the_store(suite_folder, tmp_path):
    own = load_suite(suite_folder)
    assert own.widened(chat=True) is own
    plain, chat = (load_suite().widened(chat=chat) for chat in (False, True))
    assert (len(plain.cases), len(chat.cases), plain.passages) == (80, 160, chat.passages)
    chat.save(tmp_path)
    assert load_suite(tmp_path).hash == chat.hash


def test_an_empty_passage_is_refused_with_its_line(tmp_path):
    (tmp_path / "own.jsonl").write_text('{"text": "a"}\n{"text": ""}\n')
    with pytest.raises(InputError, match="line 2"):
        load_suite(None, [tmp_path / "own.jsonl"])
