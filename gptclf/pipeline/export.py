"""Takes a classifier out of the store, if its method and its gate report allow that."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, cast

from gptclf.classifiers.base import TunedBody
from gptclf.classifiers.lora import Lora
from gptclf.errors import InputError, RefusedError
from gptclf.inference.load import load_classifier
from gptclf.interop.export import write_adapter, write_model
from gptclf.records.classifier import METHODS
from gptclf.store.store import Store
from gptclf.store.version import Version


def export(
    store: Store, version: Version, folder: Path, *, merged: bool = False
) -> Literal["peft", "transformers"]:
    """The folder appears whole or not at all, and nothing is overwritten."""
    manifest = version.manifest(version.artifact_hash())
    method = manifest.spec.method
    if not METHODS[method].tunes_body:
        raise InputError(
            f"{version} is a {method} classifier, which transformers and PEFT have no format for: "
            "it reads several depths of the base. Serve it with `gptclf serve`, or train with "
            "--method lora to export"
        )
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} is not empty: choose another --output")
    as_adapter = METHODS[method].has_adapters and not merged
    if not as_adapter:
        _require_no_forgetting(version, method)
    base = store.base(manifest.base)
    classifier = cast(TunedBody, load_classifier(version, manifest, base))
    if classifier.out_head.bias.any():
        raise InputError(
            f"the head of {version} has a bias, which transformers cannot hold: train it again"
        )
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.absolute().parent, prefix=".") as scratch:
        (staged := Path(scratch, "export")).mkdir()
        if as_adapter:
            write_adapter(staged, base, manifest.base.id, cast(Lora, classifier))
        else:
            write_model(staged, base, classifier)
        staged.rename(folder.absolute())
    return "peft" if as_adapter else "transformers"


def _require_no_forgetting(version: Version, method: str) -> None:
    """Merged weights can be taken for the base, and made to generate."""
    reports = [version.report(number) for number in version.reports()]
    answer = reports[-1].forgetting if reports else None
    if not answer or reports[-1].artifact != version.artifact_hash():
        why = f"it has no answer to question 1: run `gptclf gate {version.name} {version.number}`"
    elif answer.in_brief().blocks:
        why = f"the answer to question 1 is not clean ({answer.in_brief()})"
    elif any(report.on_forgetting == "route" for report in reports):
        why = "it was gated with --on-forgetting route"
    else:
        return
    instead = "Leave out --merged" if method == "lora" else "Only --method lora exports unmerged"
    raise RefusedError(f"{version} cannot be exported merged, because {why}. {instead}")
