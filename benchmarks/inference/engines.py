"""The engines that are compared, and how each is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gptclf
from inference.peers import Head, Peer, Runtime, load_tokenizer
from inference.runtimes import OnnxRuntime, OpenVino

BUDGETS = 256, 512, 1024


class Kind(NamedTuple):
    form: str  # of the converted model
    precision: str


FLOAT = "float"  # bf16 where the CPU multiplies it natively, and otherwise fp32
PEERS = {
    "transformers": Kind("transformers", FLOAT),
    "onnx-fp32": Kind("onnx", "fp32"),
    "onnx-int8": Kind("onnx-int8", "int8"),
    "openvino": Kind("openvino", FLOAT),
    "openvino-int8-static": Kind("openvino-static", "int8"),
    "openvino-int8-dynamic": Kind("openvino-dynamic", "int8"),
}
# Which precision is best around the int8 matmuls depends on the CPU.
_AROUND_INT8 = [{}, {"INFERENCE_PRECISION_HINT": "f32"}]
_OPENVINO_SETTINGS: dict[str, list[dict[str, str]]] = {
    "openvino": [{}],
    "openvino-static": _AROUND_INT8,
    "openvino-dynamic": [one | {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "64"} for one in _AROUND_INT8],
}


@dataclass
class Ours:
    store: str
    name: str
    version: int | None
    wanted: str  # a precision

    def load(self) -> None:
        options: dict[str, Any] = {} if self.wanted == "auto" else {"precision": self.wanted}
        self.predictor = gptclf.load(
            self.name, self.version, store=self.store, device="cpu", **options
        )

    def command(self, *arguments: object) -> list[object]:
        options = [] if self.wanted == "auto" else ["--precision", self.wanted]
        options += ["--version", str(self.version)] if self.version else []
        options += ["--store", self.store, "--device", "cpu"]
        return ["-m", "gptclf", "predict", self.name, *arguments, *options]

    def precision(self) -> str:
        return str(getattr(self.predictor, "precision", self.wanted))

    def tune(self, texts: Sequence[str], bulk: bool) -> str:
        return ""

    def predict(self, texts: Sequence[str]) -> Sequence[object]:
        return self.predictor.predict(texts)


@dataclass
class Theirs:
    kind: Kind
    folder: Path
    tokenizer: Path
    most_tokens: int
    head: Head
    threads: int

    def load(self) -> None:
        tokenizer = load_tokenizer(self.tokenizer, self.most_tokens)
        self.peer = Peer(self._runtime(), tokenizer, BUDGETS)

    def precision(self) -> str:
        return self.kind.precision

    def tune(self, texts: Sequence[str], bulk: bool) -> str:
        return self.peer.tune(texts, bulk)

    def predict(self, texts: Sequence[str]) -> Sequence[object]:
        return self.head.choose(self.peer.features(texts))

    def _runtime(self) -> Runtime:
        if self.kind.form in _OPENVINO_SETTINGS:
            return OpenVino(self.folder, self.threads, _OPENVINO_SETTINGS[self.kind.form])
        if self.kind.form != "transformers":
            return OnnxRuntime(self.folder, self.threads)

        import torch

        from inference.body import Transformers

        dtype = torch.bfloat16 if self.kind.precision == "bf16" else torch.float32
        return Transformers(self.folder, dtype, torch.device("cpu"))


Contender = Ours | Theirs
