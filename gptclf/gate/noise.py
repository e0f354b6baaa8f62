"""What changes the size of rounding do to a base, and whether a flipped case is more than that."""

import math
import statistics
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from gptclf.choices import MODULES
from gptclf.classifiers.lora import LowRank
from gptclf.errors import CaseError
from gptclf.gate.baseline import Reply, finish
from gptclf.gate.corpus import ScoredPassage
from gptclf.gate.suite import Case, Suite
from gptclf.gate.tuned import Tuned, runner_for
from gptclf.inference.generation import Generation
from gptclf.model.batch import Tokens
from gptclf.model.checkpoint import Base
from gptclf.model.gpt import Adapters
from gptclf.model.tokenizer import Tokenizer
from gptclf.progress import SILENT, Reporter
from gptclf.records.gate import Baseline, BaselineReply, PassageScore

ROUNDINGS = 3
# A failing reply is clear if the base ranks one of its tokens further below its own choice than
# this many times what rounding moves that reply's log odds.
CLEAR_MARGIN = 4.0
# Other flips are damage if more fall than rise, beyond rounding's, by so many standard errors.
ONE_SIDED = 2.5
_NOISE_RANK = 32


def rounded(base: Base, seed: int) -> Tuned:
    """Return the base with random errors as large as those of rounding each row to int8.

    The errors have a low rank, so they are adapters, and take no second copy of the weights.
    """
    random, device = torch.Generator().manual_seed(seed), base.model.device

    def errors(weight: Tensor) -> LowRank:
        step = torch.maximum(weight.amax(1), -weight.amin(1)).float().cpu() / 127
        down = torch.randn(weight.shape[1], _NOISE_RANK, generator=random)
        up = torch.randn(_NOISE_RANK, len(weight), generator=random)
        return LowRank(down.to(device), (up * step / math.sqrt(12 * _NOISE_RANK)).to(device))

    adapters: list[Adapters] = [
        {name: errors(getattr(block, name).weight) for name in MODULES}
        for block in base.model.blocks
    ]
    return Tuned.of(base, {}, adapters)


def worth_running(suite: Suite, baseline: Baseline) -> list[Case]:
    """Leave out the cases that are only for question 1 and that the base fails.

    They cannot regress, and a reply that never ends costs more than all those that do.
    """
    return [case for case in suite.cases if case.replayed or baseline.outputs[case.id].passed]


def with_noise(
    base: Base, suite: Suite, baseline: Baseline, reporter: Reporter = SILENT
) -> Baseline:
    """Add what the baseline lacks: the passages' losses, and what rounding does to everything."""
    cases = [
        case for case in worth_running(suite, baseline) if baseline.outputs[case.id].flips is None
    ]
    passages = [one for one in suite.passages if one.id not in baseline.passages]
    if not (cases or passages):
        return baseline
    reporter.say(f"Measuring how rounding moves {len(cases)} cases and {len(passages)} passages")
    outputs = [baseline.outputs[case.id] for case in cases]
    odds, passes, losses = [], [], []
    for turn, model in enumerate(_base_and_roundings(base)):
        replies = [Reply(model, c, o.hinted, o.tokens) for c, o in zip(cases, outputs, strict=True)]
        odds.append([_watch_log_odds(reply) for reply in replies])
        scored = [ScoredPassage(model, passage) for passage in passages]
        progress = partial(reporter.progress, f"Rounding {turn}/{ROUNDINGS}")
        finish([*replies, *scored], runner_for(model).step, progress)
        passes.append([_passes(reply) for reply in replies])
        losses.append([one.losses() for one in scored])

    measured = {}
    for at, (case, output) in enumerate(zip(cases, outputs, strict=True)):
        own, *others = (torch.cat([torch.zeros(0), *turn[at]]) for turn in odds)
        moves = [float((one - own).abs().max()) for one in others if len(one) == len(own) > 0]
        flips = statistics.mean(turn[at] != output.passed for turn in passes[1:])
        noise = {"flips": round(flips, 3), "wobble": round(max(moves, default=0), 3)}
        measured[case.id] = output.model_copy(update=noise)
    scores = {
        one.id: PassageScore(
            passage=suite.case_hashes[one.id],
            losses=losses[0][at],
            rounded=[round(sum(turn[at]), 3) for turn in losses[1:]],
        )
        for at, one in enumerate(passages)
    }
    more = {"outputs": baseline.outputs | measured, "passages": baseline.passages | scores}
    return baseline.model_copy(update=more)


def margins(base: Base, replies: Sequence[Reply], baseline: Baseline) -> dict[str, float]:
    """Return how far the base was from giving each of another model's replies, by case.

    That is the largest gap between the logit of its own choice and that of the reply's token. A
    reply that the base's tokenizer would prompt, spell or end otherwise has no entry.
    """
    forced, ours = {}, base.tokenizer
    for reply in replies:
        prompt = Reply(base, reply.case, baseline.outputs[reply.case.id].hinted).prompt
        is_alike = (prompt, ours.ends) == (reply.prompt, reply.tokenizer.ends)
        is_known = max(reply.tokens) < base.model.config.vocab_size
        if (
            is_alike
            and is_known
            and ours.decode(reply.tokens) == reply.tokenizer.decode(reply.tokens)
        ):
            forced[reply.case.id] = _Forced(ours, prompt, reply.tokens)
    finish(list(forced.values()), runner_for(base).step)
    return {key: round(one.margin, 3) for key, one in forced.items()}


def allowance(output: BaselineReply, baseline: Baseline) -> float:
    """Return the margin up to which rounding alone could have given another reply to this case.

    A short reply shows little of what rounding can do, so the base's median is the least.
    """
    usual = statistics.median(one.wobble or 0 for one in baseline.outputs.values() if one.passed)
    return CLEAR_MARGIN * max(output.wobble or 0, usual)


def fall_one_way(lost: int, won: int, outputs: Sequence[BaselineReply]) -> bool:
    """Return whether flips that are each within noise are together more than that."""
    by_rounding = sum((one.flips or 0) * (1 if one.passed else -1) for one in outputs)
    return lost > 0 and lost - won - max(by_rounding, 0) >= ONE_SIDED * math.sqrt(lost + won)


class _Forced(Generation):
    """Takes the given tokens, and notes the most by which the model would have chosen another."""

    def __init__(self, tokenizer: Tokenizer, prompt: Tokens, tokens: Tokens) -> None:
        super().__init__(tokenizer, prompt, len(tokens), draft=tokens)
        self.forced, self.margin = tokens, 0.0

    def choose(self, logits: Tensor) -> int:
        token = self.forced[len(self.tokens)]
        self.margin = max(self.margin, float(logits[super().choose(logits)] - logits[token]))
        return token


def _base_and_roundings(base: Base) -> Iterator[Base]:
    yield base
    yield from (rounded(base, seed) for seed in range(ROUNDINGS))


def _watch_log_odds(reply: Reply) -> list[Tensor]:
    """Return a list that gets the log odds of the expected tokens against all others."""
    seen: list[Tensor] = []

    def note(logits: Tensor) -> None:
        if not seen:  # the first pass has every token of the draft
            tokens = torch.tensor(reply.expected[: len(logits)])[:, None]
            others = logits.scatter(1, tokens, -torch.inf).logsumexp(1)
            seen.append(logits.gather(1, tokens)[:, 0] - others)

    reply.on_logits = note
    return seen


def _passes(reply: Reply) -> bool:
    try:
        return not reply.faults()
    except CaseError:
        return False
