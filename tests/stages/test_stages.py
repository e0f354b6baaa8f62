import shutil

import pytest
from transformers import AutoModelForCausalLM

import gptclf
from gptclf.errors import DamagedError, GptclfError, InputError, RefusedError
from gptclf.model import checkpoint
from gptclf.records.config import RunConfig
from gptclf.records.data import row_hash
from gptclf.stages.finetune import finetune_version
from gptclf.stages.gate import gate_version
from gptclf.stages.prepare import prepare, reread
from gptclf.training.finetune import Trainer
from tests.support import METHODS, flip_last_byte, run_here, save_rows, save_tiny_gpt, toy_rows

pytestmark = pytest.mark.slow


def test_prepare_records_a_baseline_before_any_training(job):
    store, version, _, _ = prepare(RunConfig(**job))
    assert not version.trained
    assert len(store.baseline(version.plan().baseline).outputs) == 6


def test_a_changed_base_does_not_get_a_new_baseline_by_itself(job, tmp_path):
    job["base"] = str(save_tiny_gpt(tmp_path / "base"))
    store, _, _, _ = prepare(RunConfig(**job))
    save_tiny_gpt(tmp_path / "base", seed=1)
    with pytest.raises(RefusedError, match="stale"):
        prepare(RunConfig(**job))
    assert len(store.baselines()) == len(list(store.versions("toy"))) == 1


def test_a_version_outlives_its_base_and_suite_folders(job, tmp_path):
    base, suite = (shutil.copytree(job[key], tmp_path / key) for key in ("base", "suite"))
    store, version, dataset, _ = prepare(RunConfig(**job | {"base": str(base), "suite": suite}))
    shutil.rmtree(base)
    shutil.rmtree(suite)
    finetune_version(store, version, dataset)
    assert gate_version(store, version).passed


@pytest.mark.parametrize("damage", [flip_last_byte, lambda path: path.unlink()])
def test_prepare_refuses_a_damaged_copy_of_the_base(job, damage):
    store = prepare(RunConfig(**job)).store
    damage(copy := next(store.folder.root.glob("bases/*/model.safetensors")))
    with pytest.raises(DamagedError, match="Delete it, and the next `gptclf prepare` copies it"):
        prepare(RunConfig(**job))
    assert len(list(store.versions("toy"))) == 1
    shutil.rmtree(copy.parent)
    assert prepare(RunConfig(**job)).version.number == 2


def test_prepare_takes_the_stored_copy_of_a_base_that_was_saved_in_another_way(job, tmp_path):
    first = prepare(RunConfig(**job))
    sharded = shutil.copytree(job["base"], tmp_path / "sharded")
    (sharded / "model.safetensors").unlink()
    AutoModelForCausalLM.from_pretrained(job["base"]).save_pretrained(
        sharded, max_shard_size="100KB"
    )
    second = prepare(RunConfig(**job | {"base": str(sharded)}))
    assert "model.safetensors" not in [file.name for file in second.base.files]
    assert second.store.folder.names("bases") == [first.base.hash] == [second.base.hash]


def test_a_run_in_this_process_loads_its_base_once(job, monkeypatch):
    """`load_base` is imported by name, so its calls are counted by one that only it makes here."""
    real, loads = checkpoint.assemble, []
    monkeypatch.setattr(checkpoint, "assemble", lambda *given: loads.append(1) or real(*given))
    for count in (1, 2):  # into a new store, and then beside a live version
        assert gptclf.train(**job, progress=False).promoted
        assert len(loads) == count


def test_a_later_run_keeps_the_stored_splits(job):
    _, first, _, _ = prepare(RunConfig(**job))
    save_rows(job["data"], toy_rows(20, seed=3) + toy_rows())
    _, second, dataset, _ = prepare(RunConfig(**job, seed=7))
    assert first.assignments().splits().items() < second.assignments().splits().items()
    assert set(second.assignments().rows["test"]) == {
        row_hash(t) for t, _ in dataset.splits["test"]
    }
    assert reread(second).splits == dataset.splits


def test_data_that_changed_between_stages_is_refused(job):
    _, version, _, _ = prepare(RunConfig(**job))
    save_rows(job["data"], toy_rows(seed=1))
    with pytest.raises(InputError, match="train file has changed"):
        reread(version)


def test_another_task_with_the_same_file_name_does_not_replace_the_live_one(job):
    _, version = run_here(job, name=None)
    assert version.name == "rows"
    save_rows(job["data"], toy_rows()[:120])
    with pytest.raises(InputError, match="--name rows"):
        prepare(RunConfig(**job | {"name": None}))


def test_training_that_writes_to_the_base_stores_nothing(job, monkeypatch):
    real = Trainer.train

    def careless(trainer, *rest):
        trainer.engine.base.model.final_norm.bias += 1
        return real(trainer, *rest)

    monkeypatch.setattr(Trainer, "train", careless)
    store, version, dataset, _ = prepare(RunConfig(**job))
    with pytest.raises(GptclfError, match="base's weights changed"):
        finetune_version(store, version, dataset)
    with pytest.raises(InputError, match="not trained"):
        gate_version(store, version)


def cut_short(path):
    """By more than a line's end, which is no part of a case."""
    path.write_bytes(path.read_bytes()[:-2])


@pytest.mark.parametrize("damage", [cut_short, lambda path: path.unlink()])
@pytest.mark.parametrize(
    "pattern",
    ["baselines/*", "bases/*/model.safetensors", "suites/*/first.jsonl", "**/weights-*"],
)
def test_missing_or_changed_evidence_never_passes(job, pattern, damage):
    store, version = run_here(job, gated=False)
    damage(next(store.folder.root.glob(pattern)))
    report = gate_version(store, version, "route")
    assert (report.passed, report.serving) == (False, None)
    assert version.latest_report() == report


@pytest.mark.parametrize("method", METHODS)
def test_every_method_goes_from_rows_to_a_verdict_on_every_family(job, family_folder, method):
    store, version = run_here(job, base=str(family_folder), method=method, on_forgetting="route")
    report, epochs = version.latest_report(), version.manifest().training.epochs
    assert report.serving.count("unchanged") == 6
    assert (report.forgetting.status == "weights untouched") == (method in METHODS[:2])
    assert epochs[1].train_loss < epochs[0].train_loss
    assert store.folder.names("scratch") == []
