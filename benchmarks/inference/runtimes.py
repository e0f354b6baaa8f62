"""ONNX Runtime and OpenVINO. Neither imports torch, which would count as its memory."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inference.peers import Array, Batch, Runtime


class OnnxRuntime(Runtime):
    def __init__(self, folder: Path, threads: int) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = onnxruntime.InferenceSession(
            folder / "model.onnx", options, providers=["CPUExecutionProvider"]
        )

    def run(self, batches: Sequence[Batch]) -> list[Array]:
        return [self.session.run(None, batch._asdict())[0] for batch in batches]


class OpenVino(Runtime):
    def __init__(self, folder: Path, threads: int, settings: list[dict[str, str]]) -> None:
        self.file = folder / "model.xml"
        self.threads = threads
        self.settings = settings
        self.variant: dict[str, str] = {}
        self.choose(self.variants(bulk=False)[0])

    def variants(self, bulk: bool) -> list[dict[str, str]]:
        """In bulk, a stream for each thread can beat one that has them all."""
        streams = sorted({1, self.threads}) if bulk else [1]
        return [one | {"NUM_STREAMS": str(count)} for one in self.settings for count in streams]

    def choose(self, variant: dict[str, str]) -> None:
        import openvino

        if variant == self.variant:
            return
        self.variant = variant
        self.request: Any = None
        self.queue: Any = None  # first, so that two compiled models never add up to the peak
        threads = {"INFERENCE_NUM_THREADS": str(self.threads), "ENABLE_HYPER_THREADING": "YES"}
        compiled = openvino.Core().compile_model(self.file, "CPU", threads | variant)
        self.streams = int(variant["NUM_STREAMS"])
        if self.streams == 1:
            self.request = compiled.create_infer_request()
        else:
            self.queue = openvino.AsyncInferQueue(compiled, self.streams)

    def run(self, batches: Sequence[Batch]) -> list[Array]:
        if self.request is not None:
            return [self.request.infer(list(batch))[0] for batch in batches]
        found: dict[int, Array] = {}
        self.queue.set_callback(
            lambda request, at: found.update({at: request.get_output_tensor().data.copy()})
        )
        for at, batch in enumerate(batches):
            self.queue.start_async(list(batch), at)
        self.queue.wait_all()
        return [found[at] for at in range(len(batches))]
