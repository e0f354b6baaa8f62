from datetime import UTC, datetime

import pytest

from gptclf.monitoring.series import job_samples
from tests.monitoring.harness import job_record as job

KILLED = {"exit_code": None, "stage": "finetune", "ago": 600}


def exported(*oldest_first):
    samples = job_samples(oldest_first[::-1], datetime.now(UTC))
    return {(sample.gauge, *sample.labels): sample.value for sample in samples}


@pytest.mark.parametrize(
    ("jobs", "reason"),
    [
        ([{}], None),
        ([{"exit_code": None, "ago": 30}], None),
        ([{"exit_code": 3, "stage": "gate"}], None),
        ([{"exit_code": 3, "stage": "prepare"}], "error"),
        ([{"exit_code": 1}], "error"),
        ([{"exit_code": 2}], "input"),
        ([{"exit_code": 130}], "stopped"),
        ([KILLED], "killed"),
        ([KILLED, {}], None),
        ([KILLED, {"stage": "finetune"}], None),
        ([KILLED, {"exit_code": 3, "stage": "gate"}], None),
        ([KILLED, {"stage": "prepare"}], "killed"),
        ([KILLED, {"exit_code": None, "stage": "finetune"}], "killed"),
        ([KILLED, {"ago": 900}], "killed"),  # it began later, and ended before the crash
        ([{}, KILLED], "killed"),  # it ended later, and began before the one that crashed
    ],
)
def test_a_failure_stands_until_a_later_job_has_done_the_work(jobs, reason):
    found = exported(*(job(**one) for one in jobs))
    failed = {key[1]: count for key, count in found.items() if key[0] == "jobs_failed"}
    assert failed == {one: one == reason for one in ("error", "input", "stopped", "killed")}


def test_a_job_that_moves_does_not_hide_one_that_is_stuck():
    stuck, moving = job(None, "finetune", idle=4000), job(None, "finetune")
    found = exported(job(**KILLED, idle=9000), stuck, moving, job(None, "wait", idle=50))
    assert found["jobs_running",] == 3
    assert found["job_idle_seconds", "finetune"] == pytest.approx(4000, abs=30)
    assert found["job_idle_seconds", "wait"] == pytest.approx(50, abs=30)


def test_a_job_that_does_not_train_leaves_the_last_trainings_figures():
    first = job(ago=90, device="cuda", seconds={"finetune": 1})
    second = job(ago=60, device="cpu", fallback=True, seconds={"finetune": 70, "gate": 9})
    last = job(stage="gate", seconds={"gate": 5})
    found = exported(first, second, last)
    assert (found["job_stage_seconds", "finetune"], found["job_stage_seconds", "gate"]) == (70, 5)
    assert (found["job_device", "cpu"], found["job_cpu_fallback",]) == (1, 1)
    assert ("job_device", "cuda") not in found
    assert found["job_started_timestamp_seconds",] == last.started.timestamp()
    assert exported(second, first)["job_cpu_fallback",] == 0
