"""Converts a transformers model for ONNX Runtime and OpenVINO, once."""

import hashlib
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn
from transformers import AutoTokenizer
from transformers.pytorch_utils import Conv1D

from gptclf.data.reader import SAMPLE, read_labelled
from gptclf.model.checkpoint import weight_files
from inference.body import Body
from inference.peers import encode, load_tokenizer

CALIBRATION_TEXTS, CALIBRATION_TOKENS = 64, 128
_EXAMPLE = torch.arange(21).view(3, 7), torch.tensor([6, 4, 2])


class Converted:
    """A folder in the cache for each form of one model."""

    def __init__(self, source: Path, cache: Path) -> None:
        digest = hashlib.sha256()
        for file in weight_files(source):
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
        self.source = source
        self.root = cache / digest.hexdigest()[:16]
        self.root.mkdir(parents=True, exist_ok=True)

    def folder(self, form: str) -> Path:
        if form == "transformers":
            return self.source
        if not (target := self.root / form).exists():
            print(f"Making {target}", file=sys.stderr, flush=True)
            with TemporaryDirectory(dir=self.root) as scratch, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the tracer's, about shapes that do not change
                (partial := Path(scratch, form)).mkdir()
                _WRITERS[form](self, partial)
                partial.rename(target)
        return target


def _tokenizer(model: Converted, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model.source)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


def _onnx(model: Converted, folder: Path) -> None:
    torch.onnx.export(
        _exportable(model),
        _EXAMPLE,
        folder / "model.onnx",
        input_names=["ids", "last"],
        dynamic_axes={"ids": [0, 1], "last": [0]},
        opset_version=20,  # the first with GELU as one operator
        dynamo=False,
    )


def _onnx_int8(model: Converted, folder: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    source = model.folder("onnx") / "model.onnx"
    quantize_dynamic(source, folder / "model.onnx", ["MatMul"], per_channel=True)


def _openvino(model: Converted, folder: Path) -> None:
    import openvino

    graph = openvino.convert_model(model.folder("onnx") / "model.onnx")
    openvino.save_model(graph, folder / "model.xml", compress_to_fp16=False)


def _openvino_static(model: Converted, folder: Path) -> None:
    """NNCF's recipe for transformers, with SmoothQuant. It calibrates on the built-in sample."""
    import nncf
    import openvino

    rows = read_labelled(SAMPLE).rows
    texts = [row.text for row in rows[:: max(len(rows) // CALIBRATION_TEXTS, 1)]]
    tokens = encode(load_tokenizer(model.folder("tokenizer"), CALIBRATION_TOKENS), texts)
    inputs = [(torch.tensor([ids]).numpy(), torch.tensor([len(ids) - 1]).numpy()) for ids in tokens]
    graph = nncf.quantize(
        openvino.Core().read_model(model.folder("openvino") / "model.xml"),
        nncf.Dataset(inputs),
        subset_size=len(inputs),
        model_type=nncf.ModelType.TRANSFORMER,
    )
    openvino.save_model(graph, folder / "model.xml", compress_to_fp16=False)


def _openvino_dynamic(model: Converted, folder: Path) -> None:
    """Only the weights. Activations are quantized as the model runs."""
    import nncf
    import openvino

    graph = openvino.Core().read_model(model.folder("openvino") / "model.xml")
    graph = nncf.compress_weights(graph, mode=nncf.CompressWeightsMode.INT8_ASYM)
    openvino.save_model(graph, folder / "model.xml", compress_to_fp16=False)


def _exportable(model: Converted) -> Body:
    """With plain linear layers for GPT-2's own, since those are what the optimizers look for."""
    body = Body(model.source, torch.float32)
    for name, module in list(body.named_modules()):
        if isinstance(module, Conv1D):
            linear = nn.Linear(module.nx, module.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(module.weight.T.contiguous()), module.bias
            body.set_submodule(name, linear.requires_grad_(False))
    return body


_WRITERS: dict[str, Callable[[Converted, Path], None]] = {
    "tokenizer": _tokenizer,
    "onnx": _onnx,
    "onnx-int8": _onnx_int8,
    "openvino": _openvino,
    "openvino-static": _openvino_static,
    "openvino-dynamic": _openvino_dynamic,
}
