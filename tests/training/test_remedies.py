import pytest
import torch

from gptclf.classifiers.activations import compute_activations
from gptclf.gate.baseline import record_baseline
from gptclf.gate.questions import Examiner
from gptclf.gate.remedies import remedies
from gptclf.gate.suite import load_suite
from gptclf.gate.tuned import runner_for, tuned_base
from gptclf.inference.generation import Generation
from gptclf.inference.load import load_classifier, stored_base
from gptclf.records.training import Forgetting
from tests.support import METHODS, random_classifier, run_here, train

pytestmark = pytest.mark.slow


def verdicts(*statuses):
    found = iter(statuses)
    return [lambda classifier: Forgetting(status=next(found), broken=[], drift={})]


@pytest.mark.parametrize(
    ("statuses", "on_forgetting", "kept"),
    [
        (["passed", "passed", "failed"], "block", 2),
        (["passed", "not covered", "failed"], "block", 1),
        (["failed", "failed", "failed"], "block", 3),
        (["passed", "passed", "failed"], "route", 3),
    ],
)
def test_the_best_checkpoint_that_passes_is_kept(engine, statuses, on_forgetting, kept):
    options = {"method": "lora", "epochs": 3, "on_forgetting": on_forgetting}
    _, training, _ = train(engine, hooks=verdicts(*statuses), **options)
    losses = [epoch.validation_loss for epoch in training.epochs]
    assert losses == sorted(losses, reverse=True)
    assert (training.chosen_epoch, training.held_back) == (kept, kept < 3)


def test_a_run_examines_every_checkpoint_and_stores_an_earlier_one_that_passes(job):
    _, version = run_here(job, method="last-block", lr=4e-4, epochs=6)
    report = version.latest_report()
    statuses = [epoch.forgetting.status for epoch in report.checkpoints]
    assert (statuses[0], statuses[-1]) == ("passed", "failed")
    assert report.forgetting.status == statuses[report.chosen_checkpoint - 1] == "passed"
    kept = report.checkpoints[report.chosen_checkpoint - 1].forgetting
    assert kept.drift == pytest.approx(report.forgetting.in_brief().drift, abs=1e-7)


@pytest.mark.parametrize("last_loss", [0.1, 0.9])
def test_remedies_start_with_the_free_ones_and_never_cut_a_run_that_is_still_learning(
    job, last_loss
):
    version = run_here(job, method="lora", lr=0.05)[1]
    manifest = version.manifest()
    losses = zip(manifest.training.epochs, (0.5, last_loss), strict=True)
    epochs = [epoch.model_copy(update={"validation_loss": loss}) for epoch, loss in losses]
    training = manifest.training.model_copy(update={"epochs": epochs})
    found = list(remedies(version.latest_report(), manifest.spec, training, "toy 1"))
    less = ["--lr 0.01", "--rank 4 --modules qkv"] if last_loss > 0.5 else []
    free = ["gptclf gate toy 1 --on-forgetting route", "--method readout"]
    assert [remedy.how for remedy in found] == [*free, "--mix 0.05", *less]
    assert all("cost" in remedy.name for remedy in found[2:])


@pytest.mark.parametrize("method", ["readout", "lora"])
def test_rank_and_modules_decide_what_is_stored(job, method):
    store, version = run_here(job, gated=False, method=method, rank=2, modules="mlp_out, qkv")
    manifest = version.manifest()
    adapter = load_classifier(version, manifest, stored_base(store, manifest.base)).adapters[-1]
    assert {name: up.shape[0] for name, up in adapter.up.items()} == {"qkv": 2, "mlp_out": 2}


@pytest.mark.parametrize("method", METHODS[2:])
def test_the_mix_sees_the_model_that_the_gate_sees(family, method):
    candidate = random_classifier(family.base, method)
    text, seen = list(range(3, 300)), []  # longer than any text that it classifies
    states = candidate.hidden_states(
        family.backbone, compute_activations(family.backbone, [text], candidate.needs)
    )
    generation = Generation(family.base.tokenizer, text, 1)
    generation.accept = seen.append
    runner_for(tuned_base(family.base, candidate)).step([generation])
    assert torch.allclose(family.base.model.out_head(states[-1]), seen[0][0], atol=1e-3)


@pytest.mark.parametrize("method", METHODS[2:])
def test_a_mix_lowers_the_drift(engine, suite_folder, method):
    suite = load_suite(suite_folder)
    examiner = Examiner(engine, suite, record_baseline(engine, "tiny", suite))
    general = [engine.base.tokenizer.encode(f"Q: Is {n} even?\nA: Ask again.") for n in range(9)]
    plain, mixed = (
        train(engine, hooks=[examiner.checkpoint, general], method=method, lr=3e-3, mix=mix)[1]
        for mix in (None, 0.05)
    )
    drifts = [sum(run.epochs[-1].forgetting.drift.values()) for run in (plain, mixed)]
    assert drifts[1] < drifts[0] * 0.7


def test_the_built_in_mix_trains_on_every_family(job, family_folder):
    _, version = run_here(
        job, gated=False, base=str(family_folder), method="lora", mix=0.1, epochs=1
    )
    assert version.manifest().training.settings.mix == 0.1
