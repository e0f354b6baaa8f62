"""What to try after a refusal, the cheapest first."""

from collections.abc import Iterator

from gptclf.choices import USUAL_MIX
from gptclf.records.classifier import METHODS, ClassifierSpec
from gptclf.records.gate import Decision, Remedy
from gptclf.records.training import Training

_EARLIER = "An earlier checkpoint"
_SLOWER = "A lower learning rate"
_SMALLER = "A lower rank or fewer modules"
_MIX = "General instructions in the mix"
_MEND_THE_ENGINE = Remedy(name="Nothing waives question 2. To rule out a GPU", how="--device cpu")
_COVER = Remedy(name="Add cases that the base passes", how="--cases FILE")


def remedies(
    decision: Decision, spec: ClassifierSpec, training: Training, version: str
) -> Iterator[Remedy]:
    """`version` is a name and a number, as commands take them."""
    if decision.passed or not (decision.forgetting and decision.serving):
        return
    route = Remedy(
        name="Keep the weights unmerged, with no retraining",
        how=f"gptclf gate {version} --on-forgetting route",
    )
    if decision.serving.status == "failed":
        yield _MEND_THE_ENGINE
    elif decision.waivable:
        yield from _for_unfitness(training, version)
    elif decision.forgetting.status == "not covered":
        yield from (_COVER, route)
    else:
        yield from _for_forgetting(spec, training)
        if not decision.forgetting.count("errored"):
            yield route
        yield Remedy(name="A method that cannot forget", how="--method readout")


def remedies_elsewhere(decision: Decision, other_tokenizer: bool) -> Iterator[Remedy]:
    """Advise on weights that another tool tuned, whose options are unknown."""
    if decision.passed or not (decision.forgetting and decision.serving):
        return
    if decision.serving.status == "failed":
        yield _MEND_THE_ENGINE
    elif decision.forgetting.status == "not covered":
        yield _COVER
    else:
        if other_tokenizer:
            yield Remedy(
                name="Check its tokenizer, chat template and end tokens, which are not the base's"
            )
        for name in (_EARLIER, _SLOWER, _SMALLER, _MIX, "Send only the task to these weights"):
            yield Remedy(name=name)


def _for_forgetting(spec: ClassifierSpec, training: Training) -> Iterator[Remedy]:
    settings = training.settings
    if all(epoch.forgetting for epoch in training.epochs):
        yield Remedy(name=f"{_EARLIER}: tried already, and none of {len(training.epochs)} passes")
    yield Remedy(name=_SLOWER, how=f"--lr {settings.lr / 5:g}")
    if METHODS[spec.method].has_adapters:
        smaller = [f"--rank {max(spec.rank // 4, 1)}"] if spec.rank > 1 else []
        smaller += [f"--modules {spec.modules[0]}"] if len(spec.modules) > 1 else []
        if smaller:
            yield Remedy(name=_SMALLER, how=" ".join(smaller))
    elif spec.tuned_tokens:  # so every weight was tuned
        yield Remedy(name=_SMALLER, how="--method lora --rank 4")
    if settings.mix < 1:
        share = min(settings.mix * 3, 1) or USUAL_MIX
        yield Remedy(name=_MIX, how=f"--mix {share:g}")


def _for_unfitness(training: Training, version: str) -> Iterator[Remedy]:
    if training.held_back:
        name = "Train again, and keep the better checkpoint that forgot"
        yield Remedy(name=name, how="--on-forgetting route")
    yield Remedy(name="Add rows or mend labels, going by the report's examples")
    yield Remedy(
        name="Accept it as it is, on the record", how=f"gptclf promote {version} --accept REASON"
    )
