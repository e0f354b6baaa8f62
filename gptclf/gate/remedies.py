"""What to try after a refusal, beginning with what costs no accuracy."""

from collections.abc import Iterator

from gptclf.choices import USUAL_MIX
from gptclf.records.classifier import METHODS, ClassifierSpec
from gptclf.records.gate import Decision, Remedy
from gptclf.records.training import Training

_MIX = "General instructions in the mix"
# The costs are those of docs/performance.md, under "Methods and remedies".
_SLOWER = "A lower learning rate, which has cost up to 6 points of accuracy and seldom passes alone"
_SMALLER = "A lower rank or fewer modules, at no cost on an easy task, but it seldom passes alone"
_MIX_COST = "which has cost lora under a point of accuracy"
_MEND_THE_ENGINE = Remedy(name="Nothing waives question 2. To rule out a GPU", how="--device cpu")
_COVER = Remedy(name="Add cases that the base passes", how="--cases FILE")


def remedies(
    decision: Decision, spec: ClassifierSpec, training: Training, version: str
) -> Iterator[Remedy]:
    """`version` is a name and a number, as commands take them."""
    if decision.passed or not (decision.forgetting and decision.serving):
        return
    route = Remedy(
        name="Keep the weights unmerged, with no retraining and no loss of accuracy",
        how=f"gptclf gate {version} --on-forgetting route",
    )
    if decision.serving.status == "failed":
        yield _MEND_THE_ENGINE
    elif decision.waivable:
        yield from _for_unfitness(training, version, _has_held_out_rows(decision))
    elif decision.forgetting.status == "not covered":
        yield from (_COVER, route)
    else:
        if not decision.forgetting.count("errored"):
            yield route
        yield Remedy(name="A method that cannot forget", how="--method readout")
        yield from _for_forgetting(spec, training)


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
        yield Remedy(name="Send only the task to these weights, which costs no accuracy")
        for name in (_MIX, "An earlier checkpoint", "A lower learning rate, rank or epoch count"):
            yield Remedy(name=f"{name}, which can cost accuracy on the task")


def _for_forgetting(spec: ClassifierSpec, training: Training) -> Iterator[Remedy]:
    settings = training.settings
    if not settings.mix:
        yield Remedy(name=f"{_MIX}, {_MIX_COST}", how=f"--mix {USUAL_MIX:g}")
    elif settings.mix < 1:
        yield Remedy(
            name=f"More of the mix, {_MIX_COST}", how=f"--mix {min(settings.mix * 3, 1):g}"
        )
    if training.under_trained:
        return
    yield Remedy(name=_SLOWER, how=f"--lr {settings.lr / 5:g}")
    if METHODS[spec.method].has_adapters:
        smaller = [f"--rank {max(spec.rank // 4, 1)}"] if spec.rank > 1 else []
        smaller += [f"--modules {spec.modules[0]}"] if len(spec.modules) > 1 else []
        if smaller:
            yield Remedy(name=_SMALLER, how=" ".join(smaller))
    elif spec.tuned_tokens:  # so every weight was tuned
        yield Remedy(name=_SMALLER, how="--method lora --rank 4")


def _has_held_out_rows(decision: Decision) -> bool:
    return bool(decision.fitness and decision.fitness.guessing.found is not None)


def _for_unfitness(training: Training, version: str, is_scored: bool) -> Iterator[Remedy]:
    if is_scored and training.under_trained:
        how = f"--epochs {2 * training.settings.epochs}"
        yield Remedy(name="Train for longer, since the last epoch was still the best", how=how)
    if training.held_back:
        name = "Train again, and keep the better checkpoint that forgot"
        yield Remedy(name=name, how="--on-forgetting route")
    if is_scored:
        yield Remedy(name="Add rows or mend labels, going by the report's examples")
    else:
        yield Remedy(name="Label some texts to score it on", how="--test FILE")
    yield Remedy(
        name="Accept it as it is, on the record", how=f"gptclf promote {version} --accept REASON"
    )
