"""Writes a classifier as a transformers model or a PEFT adapter, if its gate report allows."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, cast

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, normalizers, processors
from torch import Tensor

from gptclf.classifiers.base import TunedBody
from gptclf.classifiers.lora import BlockLora, Lora
from gptclf.classifiers.tasks import task_of
from gptclf.errors import InputError, RefusedError
from gptclf.gate.peft_adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from gptclf.inference.load import load_classifier, stored_base
from gptclf.model.checkpoint import Base, read_json
from gptclf.model.config import ModelConfig
from gptclf.model.hub import split_revision
from gptclf.records.classifier import METHODS, ClassifierSpec, Tokenization
from gptclf.records.data import FIELD_SEPARATOR
from gptclf.store.folder import beside
from gptclf.store.store import Store, Version

# What `str.strip` removes, unless that would be all.
_OUTER_SPACE = r"\A[\s\x1c-\x1f]++(?!\z)|(?<=[^\s\x1c-\x1f])[\s\x1c-\x1f]++\z"
# How transformers starts a family's class names, where that is not its capitalized model_type.
_CLASS_NAMES = {"gpt2": "GPT2", "gemma3_text": "Gemma3Text"}
_PIPE_MODEL = """from transformers import pipeline

classify = pipeline("text-classification", folder)"""
_LOAD_MODEL = """from transformers import AutoModelForSequenceClassification, AutoTokenizer

model = AutoModelForSequenceClassification.from_pretrained(folder)"""
# transformers leaves the keys of a keyword argument as they are, and looks labels up by number.
_WITH_HEAD = """import json
from pathlib import Path

{imports}

head = json.loads(Path(folder, "head.json").read_text())
head["id2label"] = {{int(at): label for at, label in head["id2label"].items()}}
{call}"""
_LOAD_ADAPTER = _WITH_HEAD.format(
    imports="from peft import AutoPeftModelForSequenceClassification\n"
    "from transformers import AutoTokenizer",
    call="model = AutoPeftModelForSequenceClassification.from_pretrained(folder, **head)",
)
_CARD = """# A text classifier from gptclf

With `folder` as this folder's path, and `texts` as a list of strings:

```python
{load}
tokenizer = AutoTokenizer.from_pretrained(folder)
batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
probs = model(**batch).logits.{activation}  # in the order of model.config.id2label
```

Or in a pipeline:

```python
{pipe}
answers = classify(texts, truncation=True, top_k=None)  # each label's name and probability
```
"""
_ADAPTER_NOTE = """
Both programs need `peft` installed. Keep all their arguments, because neither library reads an
adapter's labels by itself. From its path alone, an adapter of two labels loads with no error, but
calls them `LABEL_0` and `LABEL_1` and can give wrong probabilities.
"""
_NOVELTY_NOTE = """
This model measures no novelty. Where gptclf lowers its confidence in a text that is unlike the
training rows, this one does not. It gives the probabilities of `predict_proba(damped=False)`.
"""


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
        _require_no_forgetting(version, METHODS[method].has_adapters)
    base = stored_base(store, manifest.base)
    classifier = cast(TunedBody, load_classifier(version, manifest, base))
    if classifier.out_head.bias.any():
        raise InputError(
            f"the head of {version} has a bias, which transformers cannot hold: train it again"
        )
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    with beside(folder.absolute()) as staged:
        staged.mkdir()
        if as_adapter:
            write_adapter(staged, base, manifest.base.id, cast(Lora, classifier))
        else:
            write_model(staged, base, classifier)
        staged.rename(folder.absolute())
    return "peft" if as_adapter else "transformers"


def write_model(folder: Path, base: Base, classifier: TunedBody) -> None:
    """Write for AutoModelForSequenceClassification, with the tuned weights merged in.

    Tuned tensors are fp32, and the others keep their dtype. The config has them all load as fp32.
    """
    config, names = base.model.config, base.model.config.tensor_names
    tensors = {"score.weight": classifier.out_head.weight}
    for name, tensor in (base.model.state_dict() | classifier.tuned_weights(base.model)).items():
        if name != "out_head.weight":
            for saved, part in _parts(config, name, tensor):
                tensors[f"{names.prefix}.{saved}"] = names.laid_out(name, part)
    saved_config = _saved_config(base)
    if saved_config["model_type"] == "gemma3":  # the base holds only its text model
        saved_config = saved_config["text_config"] | {"model_type": "gemma3_text"}
    for key in ("torch_dtype", "auto_map", "_name_or_path", "_num_labels", "num_labels"):
        saved_config.pop(key, None)
    # AutoTokenizer ignores a qwen2 model's own tokenizer. Llama with biases is the same network.
    if saved_config["model_type"] == "qwen2":
        saved_config |= {"model_type": "llama", "attention_bias": True}
        for layer in range(config.layers):
            tensors[f"model.layers.{layer}.self_attn.o_proj.bias"] = torch.zeros(config.width)
    family = _CLASS_NAMES.get(saved_config["model_type"], saved_config["model_type"].title())
    saved_config |= {"architectures": [f"{family}ForSequenceClassification"]}
    _save(tensors, folder / "model.safetensors")
    _write_json(folder / "config.json", saved_config | _head(classifier.spec))
    _write_tokenizer(folder, base, classifier.spec.encoding)
    _write_card(folder, classifier.spec, _LOAD_MODEL, _PIPE_MODEL)


def write_adapter(folder: Path, base: Base, base_id: str, classifier: Lora) -> None:
    """Write for PeftModel. A fused projection's adapter becomes several that share one factor."""
    config, rank, head = base.model.config, classifier.spec.rank, _head(classifier.spec)
    body = config.tensor_names.prefix
    if multimodal := _saved_config(base)["model_type"] == "gemma3":
        body += ".language_model"
        head["text_config"] = {"pad_token_id": head.pop("pad_token_id")}
    tensors, modules = {"score.weight": classifier.out_head.weight}, set()
    for layer, adapter in enumerate(classifier.adapters):
        assert isinstance(adapter, BlockLora)
        for name, down in adapter.down.items():
            for saved, up in _parts(config, f"blocks.{layer}.{name}.weight", adapter.up[name].T):
                module = f"{body}.{saved.removesuffix('.weight')}"
                tensors |= {f"{module}.lora_A.weight": down.T, f"{module}.lora_B.weight": up}
                modules.add(saved.removesuffix(".weight").split(".", 2)[2])
    _save({f"base_model.model.{name}": t for name, t in tensors.items()}, folder / ADAPTER_WEIGHTS)
    base_name, revision = split_revision(base_id)
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS",
        "base_model_name_or_path": base_name,
        "revision": revision,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted(modules),
        # The vision tower has projections of the same names.
        **({"exclude_modules": ".*vision_tower.*"} if multimodal else {}),
        "modules_to_save": ["score"],
        "fan_in_fan_out": config.tensor_names.transposed,
        "inference_mode": True,
    }
    _write_json(folder / ADAPTER_CONFIG, settings)
    # Not config.json, with which transformers would take the folder for a whole model.
    _write_json(folder / "head.json", head)
    _write_tokenizer(folder, base, classifier.spec.encoding)
    _write_card(folder, classifier.spec, _LOAD_ADAPTER, _pipe_adapter(revision), _ADAPTER_NOTE)


def _pipe_adapter(revision: str | None) -> str:
    """Unless told otherwise, a pipeline takes the base's tokenizer and the base's main branch."""
    arguments = "tokenizer=str(folder), model_kwargs=head"
    if revision:
        arguments += f', revision="{revision}"'
    call = f'classify = pipeline("text-classification", folder, {arguments})'
    return _WITH_HEAD.format(imports="from transformers import pipeline", call=call)


def _require_no_forgetting(version: Version, has_adapters: bool) -> None:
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
    instead = "Leave out --merged" if has_adapters else "Only --method lora exports unmerged"
    raise RefusedError(f"{version} cannot be exported merged, because {why}. {instead}")


def _parts(config: ModelConfig, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Split a fused tensor, and name its parts as the body of a checkpoint does."""
    names = config.tensor_names.saved_as(name)
    heads = config.heads, config.kv_heads, config.kv_heads
    sizes = [n * config.head_size for n in heads] if len(names) == 3 else len(tensor) // len(names)
    return zip(names, tensor.split(sizes), strict=True)


def _saved_config(base: Base) -> dict[str, Any]:
    return read_json(base.files[0].parent / "config.json")


def _save(tensors: Mapping[str, Tensor], file: Path) -> None:
    own = {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
    save_file(own, file, {"format": "pt"})


def _head(spec: ClassifierSpec) -> dict[str, object]:
    return {
        "dtype": "float32",
        "id2label": dict(enumerate(spec.labels)),
        "label2id": {label: at for at, label in enumerate(spec.labels)},
        "problem_type": task_of(spec).problem_type,
        "pad_token_id": spec.encoding.start_token,
    }


def _write_card(folder: Path, spec: ClassifierSpec, load: str, pipe: str, note: str = "") -> None:
    activation = "softmax(1)" if task_of(spec).exclusive else "sigmoid()"
    card = _CARD.format(load=load, pipe=pipe, activation=activation) + note
    if spec.novelty:
        card += _NOVELTY_NOTE
    if spec.thresholds:
        card += f"\nA label is chosen only at or above its threshold: {spec.thresholds}\n"
    (folder / "README.md").write_text(card)


def _write_tokenizer(folder: Path, base: Base, encoding: Tokenization) -> None:
    """Write one that does all that `Tokenization.encode` does, so that texts need no preparing."""
    content = json.loads(base.tokenizer.to_json(after="text"))
    # The library cuts a text at its added tokens, such as Gemma's line breaks, and would prepare
    # each part as if it were a whole text. It looks for a `normalized` token only afterwards.
    # Those that spell a space as SentencePiece does would then match spaces, which they never did.
    vocabulary = content["model"]["vocab"]
    added = content["added_tokens"] = [
        token | {"normalized": token["normalized"] or not token["special"]}
        for token in content["added_tokens"]
        if token["special"] or "▁" not in token["content"] or token["content"] not in vocabulary
    ]
    tokenizer = Tokenizer.from_str(json.dumps(content))
    start = tokenizer.id_to_token(encoding.start_token)
    steps = [
        normalizers.Replace(FIELD_SEPARATOR, "\n"),
        normalizers.Replace(Regex(_OUTER_SPACE), ""),
        normalizers.Replace(Regex(r"\r\n?"), "\n"),
        normalizers.NFC(),
        normalizers.Prepend(encoding.prefix),
    ]
    # A normalized token's own spelling goes through these steps too, and must get no prefix.
    if plain := [re.escape(token["content"]) for token in added if not token["special"]]:
        alone = rf"\A{re.escape(encoding.prefix)}(?=(?:{'|'.join(plain)})\z)"
        steps.append(normalizers.Replace(Regex(alone), ""))
    if tokenizer.normalizer:
        steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{start} $A", special_tokens=[(start, encoding.start_token)]
    )
    tokenizer.no_padding()
    tokenizer.enable_truncation(encoding.max_tokens + 1)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": start,
        "padding_side": "right",
        "model_max_length": encoding.max_tokens + 1,
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": True,
    }
    _write_json(folder / "tokenizer_config.json", settings)


def _write_json(file: Path, values: Mapping[str, object]) -> None:
    file.write_text(json.dumps(values, indent=2) + "\n")
