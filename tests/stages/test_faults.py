"""Whatever goes wrong in a job, the live version is intact and a rerun finishes."""

import itertools
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from ray.exceptions import RayActorError

from gptclf import job as main_job
from gptclf.backends import CPU
from gptclf.cluster.resources import with_restarts
from gptclf.cluster.train import root_cause
from gptclf.errors import (
    GptclfError,
    InputError,
    LostWorkerError,
    NotComparedError,
    UnreachableError,
)
from gptclf.progress import SILENT
from gptclf.records.config import RunConfig
from gptclf.serving.catalog import Catalog
from gptclf.serving.default_base import find_default_base
from gptclf.stages import heartbeat
from gptclf.stages.gate import gate_version
from gptclf.store.folder import Folder
from gptclf.store.live import history, live, promote
from gptclf.store.store import Store
from tests.support import Listener, eventually, run_here

pytestmark = pytest.mark.slow

DIED = RayActorError()


def whole(store):
    """The live version's number, once all that the store shows has been opened."""
    for version in store.versions("toy"):
        assert version.plan() and version.assignments()  # noqa: PT018
        if version.trained:
            version.verify_weights(version.manifest())
            assert version.predictions(version.manifest())
        version.latest_report()
    catalog = Catalog(store, find_default_base(store, None), CPU)
    assert not catalog.refused
    return catalog.versions()["toy"]


def test_a_job_that_dies_at_any_write_leaves_the_live_version(job, monkeypatch):
    store, _ = run_here(job := job | {"method": "linear"})
    create = Folder.create
    for allowed in itertools.count():
        writes = itertools.count()

        def dying(*arguments, writes=writes, allowed=allowed):
            if next(writes) == allowed:
                raise SystemExit
            return create(*arguments)

        monkeypatch.setattr(Folder, "create", dying)
        try:
            _, version = run_here(job)
            break
        except SystemExit:
            assert whole(store) == 1
    assert allowed >= 9
    assert whole(store) == version.number


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "test", disk]).returncode:
        pytest.skip("needs the right to mount a file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_leaves_the_live_version_and_no_litter(job, small_disk):
    store, _ = run_here(job := job | {"store": str(small_disk / "store")})
    for room in (0, 12_000, 30_000, 120_000):
        (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - room))
        with pytest.raises(GptclfError, match=r"cannot write to the store .*No space left"):
            run_here(job)
        assert (whole(store), list(small_disk.rglob(".*"))) == (1, [])
        (small_disk / "ballast").unlink()
    assert run_here(job)[1].number == whole(store) > 1


def test_of_two_promotions_at_once_one_waits_to_be_compared_with_the_other(job, bucket):
    store, _ = run_here(job := job | {"store": bucket, "method": "linear"})
    rivals = [run_here(job, promoted=False)[1] for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        errors = [f.exception() for f in [pool.submit(promote, store, v) for v in rivals]]
    assert sorted(type(error).__name__ for error in errors) == ["NoneType", "NotComparedError"]
    winner = rivals[errors.index(None)]
    assert [entry.version for entry in history(store, "toy")] == [1, winner.number]
    assert [version.trained for version in store.versions("toy")] == [True] * 3


@pytest.mark.parametrize("overtaken", [1, main_job.MAX_GATES])
def test_a_run_that_is_overtaken_is_gated_against_the_new_live_version(job, overtaken):
    store, version = run_here(job := job | {"method": "linear"}, gated=False)

    def gate(*arguments):
        report = gate_version(store, version, *arguments)
        if len(version.reports()) <= overtaken:
            run_here(job)
        return report

    beat = heartbeat.Heartbeat(store.folder, "toy", "gate", SILENT)
    runner = SimpleNamespace(store=store, version=version, job=beat, gate=gate)
    runner.config, dataset = version.plan().config, main_job.run_prepare(RunConfig(**job))[2]
    if overtaken == main_job.MAX_GATES:
        with pytest.raises(NotComparedError):
            main_job._gate_and_promote(runner, dataset)
    else:
        report, promoted = main_job._gate_and_promote(runner, dataset)
        assert (promoted, report.fitness.comparison.live, live(store, "toy").version) == (
            True,
            3,
            1,
        )


def test_a_job_beats_while_it_runs_and_records_how_it_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "SECONDS_BETWEEN_HEARTBEATS", 0.01)
    store = Store.open(tmp_path, create=True)
    with heartbeat.recorded(store.folder, "toy", "prepare", SILENT) as job:
        (first,) = eventually(lambda: list(store.jobs("toy")))
        job.enter("finetune")
        eventually(lambda: next(iter(store.jobs("toy"))).seconds.get("finetune", 0) > 0.05)
    now = datetime.now(UTC)
    assert (first.alive(now), first.alive(now + timedelta(minutes=3))) == (True, False)
    for error in (InputError(), KeyboardInterrupt(), ZeroDivisionError()):
        with pytest.raises(type(error)), heartbeat.recorded(store.folder, "toy", "gate", SILENT):
            raise error
    *failed, done = store.jobs("toy")
    assert [job.exit_code for job in (*failed, done)] == [1, 130, 2, 0]
    assert (list(done.seconds), done.alive(now)) == (["prepare", "finetune"], False)


def test_only_the_last_jobs_are_kept_and_a_mistake_creates_no_store(job, monkeypatch):
    config = RunConfig(**job | {"label_column": "absent"})
    with pytest.raises(InputError):
        main_job.run(config)
    assert not Folder(job["data"].parent).exists("store")
    store = Store.open(job["store"], create=True)
    monkeypatch.setattr("gptclf.store.store.KEPT", 2)
    for _ in range(3):
        with pytest.raises(InputError):
            main_job.run(config)
    assert [(job.stage, job.exit_code) for job in store.jobs("toy")] == [("prepare", 2)] * 2


def test_more_workers_than_rows_in_a_batch_are_refused(job):
    with pytest.raises(InputError, match="4 rows, too few for 5 workers"):
        main_job.run(RunConfig(**job, batch_size=4, workers=5))


@pytest.mark.parametrize(
    ("failures", "attempts", "words", "blames_memory"),
    [
        ([LostWorkerError("stopped answering"), DIED], 4, "failed 4 times.*a worker died", True),
        ([UnreachableError("cannot reach S3")], 4, "failed 4 times.*cannot reach S3", False),
        ([LostWorkerError("different checkpoints")], 4, "different checkpoints", False),
        ([DIED, LostWorkerError("gone"), GptclfError("AccessDenied")], 1, "^AccessDenied$", False),
    ],
)
def test_only_a_loss_is_retried_and_only_a_death_is_blamed_on_memory(
    failures, attempts, words, blames_memory
):
    def attempt():
        raise root_cause(failures)

    listener = Listener()
    with pytest.raises(GptclfError, match=words) as raised:
        with_restarts(attempt, "training", listener)
    assert listener.said.count("Restarting") == attempts - 1
    assert ("memory" in str(raised.value)) == blames_memory


def test_a_bug_in_one_worker_is_not_taken_for_a_loss():
    assert root_cause([LostWorkerError("stopped answering"), ZeroDivisionError()]) is None
