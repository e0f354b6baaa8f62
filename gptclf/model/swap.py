"""The head swap."""

from collections.abc import Callable

from gptclf.choices import Method
from gptclf.model.classifier import Classifier
from gptclf.model.gpt import GPT
from gptclf.model.spec import Spec
from gptclf.model.tuned import Full, LastBlock, Lora
from gptclf.model.untouched import Linear, Readout

_KINDS: dict[Method, Callable[[GPT, Spec], Classifier]] = {
    "readout": Readout,
    "linear": Linear,
    "last-block": LastBlock,
    "lora": Lora,
    "full": Full,
}


def swap_head(base: GPT, spec: Spec) -> Classifier:
    """The base with a new, untrained `out_head`. The base itself keeps its vocabulary head."""
    return _KINDS[spec.method](base, spec)
