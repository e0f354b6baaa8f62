"""A model's greedy replies to a suite. The base's own, recorded beforehand, are the baseline."""

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial

from torch import Tensor

from gptclf.backends import describe_device
from gptclf.errors import CaseError, InputError, RefusedError
from gptclf.gate.suite import BUILT_IN, Case, Suite, load_suite
from gptclf.gate.tuned import Tuned
from gptclf.inference.engine import Engine
from gptclf.inference.generation import Generation, prompt_tokens
from gptclf.model.batch import Tokens
from gptclf.model.checkpoint import Base
from gptclf.progress import SILENT, Reporter
from gptclf.records.gate import Baseline, BaselineReply, BaseRef

# Other hardware and batch shapes move fp32 logits by far less: see docs/performance.md.
NEAR_TIE = 2e-3

TOKENS_PER_STEP = 1024
MAX_RUNNING = 32  # bounds the memory in KV caches

Step = Callable[[Sequence[Generation]], object]


class Reply(Generation):
    """A greedy reply, except that a near-tie is settled in favour of the `expected` token.

    Those tokens are checked in one pass, and decoding starts only where the model departs from
    them. With `decode_all`, the reply goes through the KV cache from its first token.
    """

    def __init__(
        self,
        model: Base,
        case: Case,
        hinted: bool = False,
        expected: Tokens = (),
        *,
        decode_all: bool = False,
    ) -> None:
        self.case = case
        self.expected = list(expected)
        self.near_ties = 0
        self.rules = model.rules if isinstance(model, Tuned) else None
        self.error: str | None = None  # why there is no reply to judge
        self.on_logits: Callable[[Tensor], None] | None = None  # gets those along `expected`
        try:
            prompt = prompt_tokens(model.tokenizer, case, case.hints if hinted else ())
        except InputError as error:
            prompt, self.error = [], str(error)
        draft = () if decode_all else expected[:-1]
        super().__init__(model.tokenizer, prompt or [0], case.max_tokens, case.stop, draft)
        if not prompt:
            self.error = self.error or "the chat template gives no tokens"
        elif len(prompt) + case.max_tokens > model.model.config.context:
            self.error = f"does not fit the model's {model.model.config.context} tokens"

    @property
    def done(self) -> bool:
        return super().done or self.error is not None

    @property
    def on_course(self) -> bool:
        at = len(self.tokens)
        return at < len(self.expected) and self.tokens == self.expected[:at]

    def faults(self) -> list[str]:
        if self.error:
            raise CaseError(self.error)
        return self.case.faults(self.text, len(self.tokens))

    def accept(self, logits: Tensor) -> None:
        if not logits.sum().isfinite():
            self.error = "the model's logits are not finite"
            return
        if self.on_logits and self.on_course:
            self.on_logits(logits)
        super().accept(logits)

    def choose(self, logits: Tensor) -> int:
        if self.rules:
            logits = self.rules.applied(logits, self.prompt, self.tokens, self.tokenizer.ends)
        best = super().choose(logits)
        if self.on_course:
            token = self.expected[len(self.tokens)]
            if token != best and logits[best] - logits[token] <= NEAR_TIE:
                self.near_ties += 1
                return token
        return best


def finish(
    replies: Sequence[Generation],
    step: Step,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """Run the replies to their ends, on the model behind `step`."""
    # The longest to decode start first, so that their steps ride along with the others' prompts.
    waiting = [reply for reply in replies if not reply.done]
    waiting.sort(key=lambda reply: (not reply.draft, reply.max_tokens))
    running: list[Generation] = []
    while waiting or running:
        room = TOKENS_PER_STEP
        while waiting and room > 0 and len(running) < MAX_RUNNING:
            running.append(waiting.pop())
            room -= len(running[-1].prompt) + len(running[-1].draft)
        step(running)
        running = [reply for reply in running if not reply.done]
        on_progress(len(replies) - len(waiting) - len(running), len(replies))


def baseline_for(
    engine: Engine,
    base_id: str,
    suite: Suite,
    stored: Sequence[Baseline],
    reporter: Reporter = SILENT,
) -> Baseline:
    """Find a stored or shipped baseline, and record only the cases that this base has never had.

    Where the base or a case has changed under its name, a person must decide that it is meant.
    """
    shipped = shipped_baselines()
    known = [*stored, *shipped]
    own = [baseline for baseline in known if baseline.base.hash == engine.base.hash]
    if exact := next((baseline for baseline in own if baseline.suite == suite.hash), None):
        return exact
    if not own and any(baseline.base.id == base_id for baseline in known):
        raise _stale(base_id, "the base's weights or tokenizer have changed since")
    by_hash = {output.case: output for b in reversed(own) for output in b.outputs.values()}
    kept = {key: by_hash[case] for key, case in suite.case_hashes.items() if case in by_hash}
    scores = {score.passage: score for b in reversed(own) for score in b.passages.values()}
    passages = {key: scores[line] for key, line in suite.case_hashes.items() if line in scores}
    built_in = load_suite().widened(chat=True).case_hashes
    for key, case in suite.case_hashes.items():
        # A release may edit a built-in case, and that must not stop the users of other bases.
        earlier = [b for b in own if b in shipped or case != built_in.get(key)]
        if key not in kept and any(key in baseline.outputs for baseline in earlier):
            raise _stale(base_id, f"the case {key!r} has been edited since")
    recorded = record_baseline(engine, base_id, suite, reporter, kept)
    return recorded.model_copy(update={"passages": passages})


def shipped_baselines() -> list[Baseline]:
    files = sorted((BUILT_IN / "baseline").glob("*.json"))
    return [Baseline.model_validate_json(file.read_bytes()) for file in files]


def record_baseline(
    engine: Engine,
    base_id: str,
    suite: Suite,
    reporter: Reporter = SILENT,
    kept: Mapping[str, BaselineReply] | None = None,
) -> Baseline:
    """Record the base's reply to every case for which none is `kept`."""

    def ask(cases: Sequence[Case], hinted: bool) -> dict[str, BaselineReply]:
        replies = [Reply(engine.base, case, hinted) for case in cases]
        task = "Baseline, hinted" if hinted else "Baseline"
        finish(replies, engine.step, partial(reporter.progress, task))
        return {r.case.id: _judged(r, hinted, suite.case_hashes[r.case.id]) for r in replies}

    outputs = dict(kept or {})
    if cases := [case for case in suite.cases if case.id not in outputs]:
        where = describe_device(engine.device)
        reporter.say(f"Recording the baseline of {base_id} for {len(cases)} cases on {where}")
    outputs |= ask(cases, hinted=False)
    failed = [case for case in cases if case.hints and not outputs[case.id].passed]
    outputs |= ask(failed, hinted=True)
    return Baseline(
        created=datetime.now(UTC),
        base=BaseRef(id=base_id, hash=engine.base.hash),
        suite=suite.hash,
        outputs={case.id: outputs[case.id] for case in suite.cases},
    )


def _judged(reply: Reply, hinted: bool, case: str) -> BaselineReply:
    try:
        passed = not reply.faults()
    except CaseError as error:
        raise InputError(f"the case {reply.case.id!r} cannot be used: {error}") from None
    return BaselineReply(
        tokens=reply.tokens, text=reply.text, passed=passed, hinted=hinted, case=case
    )


def _stale(base_id: str, why: str) -> RefusedError:
    return RefusedError(
        f"the baseline of {base_id} is stale: {why}. If that is meant, record a new one with "
        "`gptclf baseline`, giving it the same --base, --suite, --cases and --store"
    )
