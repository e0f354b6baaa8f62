"""The gate for weights that were tuned elsewhere. It needs no Ray and no store."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from gptclf.backends import choose_device, describe_device
from gptclf.choices import Device
from gptclf.gate.baseline import baseline_for
from gptclf.gate.questions import Examiner
from gptclf.gate.records import Baseline, BaseRef
from gptclf.gate.remedies import remedies_elsewhere
from gptclf.gate.replies import NEAR_TIE
from gptclf.gate.report import CheckpointReport
from gptclf.gate.suite import Suite
from gptclf.hashing import hash_bytes
from gptclf.inference.engine import Engine
from gptclf.interop.foreign import load_tuned
from gptclf.model.checkpoint import load_base, locate_base
from gptclf.progress import SILENT, Reporter


def gate_checkpoint(
    folder: Path,
    base_id: str,
    suite: Suite,
    stored: Sequence[Baseline] = (),
    device: Device = "auto",
    reporter: Reporter = SILENT,
) -> CheckpointReport:
    """Question 2 here shows that this machine reproduces the baseline."""
    engine = Engine(load_base(locate_base(base_id)), choose_device(device, strict=True))
    tuned = load_tuned(folder, engine.base)
    baseline = baseline_for(engine, base_id, suite, stored, reporter)
    decision = Examiner(engine, suite, baseline, reporter).decide(tuned)
    return CheckpointReport(
        **dict(decision),
        checkpoint=str(folder),
        artifact=tuned.hash,
        base=BaseRef(id=base_id, hash=engine.base.hash),
        suite=suite.hash,
        baseline=hash_bytes(baseline.to_bytes()),
        near_tie_margin=NEAR_TIE,
        device=describe_device(engine.device),
        created=datetime.now(UTC),
        remedies=list(
            remedies_elsewhere(decision, tuned.tokenizer.hash != engine.base.tokenizer.hash)
        ),
    )
