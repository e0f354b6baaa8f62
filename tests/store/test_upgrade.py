"""Records of earlier releases come out in today's form, and later settings do no harm."""

import json
import shutil
from pathlib import Path

import pytest

from gptclf.store.store import Store

RELEASED = Path(__file__).with_name("released")
FIRST, SECOND = RELEASED / "format-1", RELEASED / "format-1-0.2.0"


def edited(tmp_path, file, edit):
    """Return a version of a copy of a released store, after one of its records was changed."""
    store = Store.open(shutil.copytree(SECOND, tmp_path / "store"))
    path = store.folder.path(f"classifiers/lora/versions/1/{file}")
    record = json.loads(path.read_bytes())
    edit(record)
    path.write_text(json.dumps(record))
    return store.version("lora")


@pytest.mark.parametrize(
    "folder",
    sorted(RELEASED.glob("*/classifiers/*/versions/*")),
    ids=lambda p: "-".join(p.parts[-5::2]),
)
def test_every_released_record_keeps_what_it_held_and_gains_what_it_lacked(folder):
    version = Store.open(folder.parents[3]).version(folder.parents[1].name, int(folder.name))
    plan, manifest, report = (
        json.loads((folder / name).read_bytes())
        for name in ("plan.json", "classifier.json", "gate/1.json")
    )
    if plan["format"] == 1:
        config = version.plan().config.model_dump(mode="json")
        held = {key: value for key, value in plan["config"].items() if value is not None}
        if isinstance(held.get("text_column"), str):
            held["text_column"] = [held["text_column"]]
        assert {key: config[key] for key in held} == held
    training, evaluation = version.manifest().training, version.manifest().evaluation
    assert (training.device_type, training.precision in training.device) == ("cpu", True)
    assert training.settings.early_exit == manifest["training"]["settings"].get("early_exit", False)
    scores = manifest["evaluation"].get("held_out", manifest["evaluation"]["test_unseen"])
    assert evaluation.held_out.accuracy == scores["accuracy"]
    assert version.report(1).precisions == report.get("precisions", ["bf16", "fp32"])
    assert version.report(1).passed == report["passed"]


def test_a_plan_of_format_1_keeps_only_the_settings_that_were_not_defaults():
    assert Store.open(FIRST).version("tags").plan().settings == {
        "data": "/data/tags.csv",
        "label_separator": "|",
        "name": "tags",
        "base": "tiny-llama",
        "lr": 0.02,
        "epochs": 2,
        "suite": "/data/suite",
        "on_forgetting": "route",
        "store": "store",
    }


def test_pinned_rows_that_a_plan_of_format_1_inherited_are_named_by_the_store():
    own, inherited = (Store.open(SECOND).version("readout", n).plan().config for n in (1, 2))
    assert (own.pinned, inherited.pinned) == ("/tmp/work/pinned.csv", str(SECOND / "pinned"))


def test_the_device_of_an_old_manifest_is_read_from_its_description(tmp_path):
    version = edited(
        tmp_path, "classifier.json", lambda m: m["training"].update(device="CUDA (T4)")
    )
    training = version.manifest().training
    assert (training.device_type, training.precision) == ("cuda", "fp32")


def test_a_plan_with_an_unknown_setting_loads(tmp_path):
    def from_a_later_release(plan):
        del plan["config"]
        plan.update(format=2, settings={"epochs": 7, "later": 1})

    plan = edited(tmp_path, "plan.json", from_a_later_release).plan()
    assert (plan.settings["later"], plan.config.given()) == (1, {"epochs": 7})


def test_training_settings_with_an_unknown_key_load(tmp_path):
    version = edited(
        tmp_path, "classifier.json", lambda m: m["training"]["settings"].update(later=1)
    )
    assert version.manifest().training.settings.epochs == 4
