import json
import shutil
import socket
import threading
import time
from datetime import timedelta
from itertools import count
from types import SimpleNamespace

import pytest

from gptclf.errors import UnreachableError
from gptclf.monitoring import collector
from gptclf.records.version import Job
from gptclf.store import s3 as s3_module
from gptclf.store.bucket import Bucket
from gptclf.store.folder import Folder
from gptclf.store.store import Store
from tests.monitoring.harness import job_record, parsed, scraper
from tests.support import eventually, flip_last_byte, run_here

READABLE = ("store_readable",)


def add_versions(store, numbers, *without):
    first = store.folder.path("classifiers/lora/versions/1")
    for number in numbers:
        ignore = shutil.ignore_patterns("weights-*", *without)
        shutil.copytree(first, first.with_name(str(number)), ignore=ignore)


def uploaded(store, uri):
    root, copy = store.folder.root, Store.open(uri, create=True)
    for path in root.rglob("*.json"):
        copy.folder.create(str(path.relative_to(root)), path.read_bytes())
    return copy


def test_a_refused_version_is_exported_beside_the_live_one(job):
    scrape = scraper(job["store"])
    store, good = run_here(job)
    assert scrape()["gate_passed", "toy"] == scrape()["gate_fit", "toy"] == 1
    _, bad = run_here(job, method="last-block", lr=0.05)
    run_here(job, gated=False)
    found, report = scrape(), bad.latest_report()
    assert [found[key, "toy"] for key in ("gate_passed", "gate_version", "live_version")] == [
        0,
        2,
        1,
    ]
    assert found["gate_fit", "toy"] == (report.fitness.status == "passed")
    assert found["gate_cases", "first", "toy", "forgetting", "regressed"] == 3
    assert found["gate_coverage_ratio", "second", "toy", "serving"] == 2 / 3
    drift = report.forgetting.categories["first"].drift
    assert found["gate_drift_nats", "first", "toy", "forgetting"] == drift > 0
    for role, version in ("live", good), ("gated", bad):
        test = version.manifest().evaluation.test
        for key in "accuracy", "macro_f1", "calibration_error", "rows":
            assert found[f"test_{key}", "toy", role] == getattr(test, key)
        lowest = min(scores.recall for scores in test.classes.values())
        assert found["test_lowest_recall", "toy", role] == lowest
    assert found["store_info", str(store)] == found[READABLE] == 1


def test_a_version_that_is_not_fit_says_so(store):
    version = store.version("lora")
    report = version.latest_report()
    unfit = report.fitness.model_copy(update={"status": "failed"})
    version.add_report(report.model_copy(update={"fitness": unfit}), "")
    assert scraper(store)()["gate_fit", "lora"] == 0


def test_more_versions_jobs_and_classes_add_no_series(store):
    store.jobs("lora").add(job_record())
    before = scraper(store)().keys()
    path = store.folder.path("classifiers/lora/versions/1/classifier.json")
    manifest = json.loads(path.read_text())
    classes = manifest["evaluation"]["test"]["classes"]
    scores = classes["offer"] | {"rows": 5, "recall": 0.5}
    classes.clear()
    classes |= dict.fromkeys(map(str, range(1000)), scores)
    classes["untested"] = scores | {"rows": 0, "recall": 0}
    path.write_text(json.dumps(manifest))
    add_versions(store, range(2, 12))
    add_versions(store, range(12, 22), "gate")
    for _ in range(10):
        store.jobs("lora").add(job_record())
    after = scraper(store)()
    assert after.keys() == before
    assert after["test_lowest_recall", "lora", "live"] == 0.5


@pytest.mark.parametrize(
    ("key", "kept"),
    [
        ("versions/1/gate/1.json", "live_version"),
        ("versions/1/classifier.json", "gate_passed"),
        ("live/1.json", "gate_passed"),
        ("jobs/1.json", "jobs_running"),
    ],
)
def test_a_damaged_record_hides_nothing_else_and_is_logged_once(store, caplog, key, kept):
    for _ in range(2):
        store.jobs("lora").add(job_record())
    scrape, path = scraper(store), store.folder.path(f"classifiers/lora/{key}")
    whole, content = scrape(), path.read_bytes()
    path.write_text("{")
    for found in scrape(), scrape():
        assert (found[READABLE], found["damaged_records", "lora"]) == (0, 1)
        assert found["classifier_readable", "lora"] == key.startswith("jobs")  # which it can skip
        assert found["classifier_readable", "linear"] == found["gate_passed", "linear"] == 1
        assert found[kept, "lora"] == whole[kept, "lora"]
    assert caplog.text.count(str(path)) == 1
    path.write_bytes(content)
    assert scrape()[READABLE] == 1


def test_old_records_are_checked_a_few_at_a_time(store, monkeypatch):
    add_versions(store, range(2, 6))
    for number in range(2, 5):
        flip_last_byte(store.folder.path(f"classifiers/lora/versions/{number}/plan.json"))
    monkeypatch.setattr(collector, "MAX_CHECKS", 2)
    scrape = scraper(store)
    counts = [scrape()["damaged_records", "lora"] for _ in range(15)]
    assert (counts[0] < 3, sorted(counts), counts[-1]) == (True, counts, 3)


def test_an_unforeseen_error_stays_with_its_classifier(store):
    path = store.folder.path("classifiers/lora/versions/1/gate/1.json")
    report = json.loads(path.read_text())
    report["serving"]["categories"]["first"] |= {"guarded": [], "unguarded": []}
    path.write_text(json.dumps(report))
    found = scraper(store)()
    assert (found["classifier_readable", "lora"], found["classifier_readable", "linear"]) == (0, 1)


def test_a_store_may_be_missing_appear_be_damaged_and_vanish(store, tmp_path, caplog):
    caplog.set_level(
        "ERROR", "gptclf.monitoring.collector"
    )  # xdist cannot carry this name in a log
    place = tmp_path / "not \udcff yet"
    scrape = scraper(place)
    assert (scrape()[READABLE], place.exists()) == (0, False)
    store.folder.root.rename(place)
    assert scrape()[READABLE] == scrape()["gate_passed", "lora"] == 1
    flip_last_byte(place / "store.json")
    assert scrape()[READABLE] == 0
    shutil.rmtree(place)
    assert {key[0] for key in scrape()} == {"store_info", "store_readable"}


def test_strays_are_ignored_and_a_deleted_classifier_goes(store):
    scrape = scraper(store)
    scrape()
    for key in "README", ".staged", "not a name/notes":
        store.folder.create(f"classifiers/{key}", b"")
    store.folder.delete("classifiers/lora")
    found = scrape()
    assert {key[1] for key in found if key[0] == "classifier_readable"} == {"linear"}
    assert found[READABLE] == 1


def test_a_first_job_that_is_killed_shows_though_no_file_changes(store, monkeypatch):
    store.jobs("new").add(job_record(None, "prepare", ago=60))
    scrape = scraper(store)
    assert (scrape()["jobs_running", "new"], scrape()["jobs_failed", "new", "killed"]) == (1, 0)
    alive = Job.alive
    monkeypatch.setattr(Job, "alive", lambda job, now: alive(job, now + timedelta(seconds=61)))
    assert (scrape()["jobs_running", "new"], scrape()["jobs_failed", "new", "killed"]) == (0, 1)


def test_only_a_classifier_that_changed_is_read_again(store, monkeypatch):
    scrape, read, real = scraper(store), [], Folder.reading
    scrape()
    monkeypatch.setattr(Folder, "reading", lambda self, key: read.append(key) or real(self, key))
    store.jobs("lora").add(job_record())
    assert scrape()["gate_passed", "linear"] == 1
    assert {key.split("/")[1] for key in read if "/" in key} == {"lora"}


def test_a_survey_that_hangs_holds_up_no_scrape_and_then_counts_as_unreadable(store, monkeypatch):
    scrape, go, begun, real = scraper(store), threading.Event(), [], collector.list_store
    before = scrape()
    monkeypatch.setattr(collector, "SECONDS_TO_WAIT", 0.05)
    monkeypatch.setattr(
        collector, "list_store", lambda at: (begun.append(go.wait(60)), real(at))[1]
    )
    threads = threading.active_count()
    assert scrape() == scrape() == before
    assert threading.active_count() <= threads + 1
    monkeypatch.setattr(collector, "SECONDS_UNTIL_HUNG", 0)
    assert scrape()[READABLE] == 0
    go.set()
    eventually(lambda: scrape()[READABLE])
    assert all(begun)


def test_only_a_sparing_collector_rests_after_a_costly_survey(store, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0, thread_time=count(step=100).__next__)
    monkeypatch.setattr(collector, "time", clock)
    both = [collector.StoreCollector(str(store), sparing=one) for one in (False, True)]

    def sees_jobs():
        return [("jobs_running", "lora") in parsed(one.scrape()) for one in both]

    assert sees_jobs() == [False, False]
    store.jobs("lora").add(job_record())
    assert sees_jobs() == [True, False]
    clock.monotonic = lambda: 61
    assert sees_jobs() == [True, True]


@pytest.fixture
def silent_s3(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        s3_module.client.cache_clear()
        yield
    s3_module.client.cache_clear()


@pytest.mark.usefixtures("silent_s3")
def test_an_s3_that_never_answers_is_given_up_on(caplog):
    began = time.monotonic()
    assert scraper("s3://tests/silent")()[READABLE] == 0
    assert "cannot reach" in caplog.text
    assert time.monotonic() - began < 30  # a patient client's first attempt alone takes 60


@pytest.mark.cluster
def test_s3_gives_what_a_folder_gives_and_reads_each_version_once(store, bucket):
    add_versions(store, range(2, 30), "gate")
    store.jobs("lora").add(job_record(1))
    copy, scrape, requests = uploaded(store, bucket), scraper(bucket), []
    events = s3_module.client(patient=False).meta.events
    events.register("before-send.s3", note := lambda **_: requests.append(1))
    found, first = scrape(), len(requests)
    scrape()
    events.unregister("before-send.s3", note)
    records = len(list(store.folder.root.rglob("plan.json")))  # each is checked once
    assert first < 25 + 2 * records
    assert len(requests) - first == 4  # the marker twice, and two lists
    for key, value in scraper(store)().items():
        assert key[0] in ("store_info", "store_read_timestamp_seconds") or found[key] == value
    copy.jobs("lora").update(1, job_record(0))
    assert scrape()["jobs_failed", "lora", "error"] == found["jobs_failed", "lora", "error"] - 1


@pytest.mark.cluster
def test_an_outage_is_the_stores_fault_and_a_withheld_object_its_classifiers(
    store, s3, bucket, monkeypatch
):
    uploaded(store, bucket)
    scrape, real, outage = scraper(bucket), Bucket._read, False
    with s3.cut():
        assert scrape()[READABLE] == 0

    def withheld(self, key):
        if "/lora/" in key:
            s3.down = outage
            raise UnreachableError("AccessDenied")
        return real(self, key)

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "_read", withheld)
        found = scrape()
        assert (found["classifier_readable", "lora"], found["gate_passed", "linear"]) == (0, 1)
        outage = True
        found, s3.down = scrape(), False
        assert {key[0] for key in found} == {"store_info", "store_readable"}
    assert scrape()[READABLE] == 1
