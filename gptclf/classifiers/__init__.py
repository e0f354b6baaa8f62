"""The head swap, and one file for each method of training a classifier."""

from gptclf.choices import MethodName
from gptclf.classifiers.base import Classifier
from gptclf.classifiers.few_shot import FewShot
from gptclf.classifiers.finetuned import Full, LastBlock
from gptclf.classifiers.linear import LinearProbe
from gptclf.classifiers.lora import Lora
from gptclf.classifiers.readout import Readout
from gptclf.model.gpt import GPT
from gptclf.records.classifier import ClassifierSpec

CLASSIFIERS: dict[MethodName, type[Classifier]] = {
    "readout": Readout,
    "few-shot": FewShot,
    "linear": LinearProbe,
    "last-block": LastBlock,
    "lora": Lora,
    "full": Full,
}


def swap_head(base: GPT, spec: ClassifierSpec) -> Classifier:
    """Give the base a new, untrained `out_head` for the classes: see `Classifier.__init__`.

    The base itself is not changed, and keeps its vocabulary head for generation.
    """
    return CLASSIFIERS[spec.method](base, spec)
