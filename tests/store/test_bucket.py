"""A store on a real S3 server behaves as one in a folder."""

import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gptclf.backends import CPU
from gptclf.errors import DamagedError, InputError, UnreachableError
from gptclf.serving.catalog import Catalog
from gptclf.serving.default_base import find_default_base
from gptclf.stages.gate import gate_version
from gptclf.store import live as log
from gptclf.store.bucket import Bucket
from gptclf.store.files import files_at
from gptclf.store.live import live, promote, roll_back
from gptclf.store.s3 import client, split_uri
from gptclf.store.store import Store
from tests.support import flip_last_byte, run_here


@pytest.fixture(params=["folder", "bucket"])
def files(request, tmp_path):
    return files_at(tmp_path if request.param == "folder" else request.getfixturevalue("bucket"))


@pytest.mark.slow
def test_files_are_created_once_listed_replaced_and_deleted(files):
    assert (files.create("a/1.json", b"first"), files.create("a/1.json", b"first")) == (True, False)
    files.create("a/b/c", b"")
    files.create("ab", b"a neighbour")
    assert (files.names("a"), files.numbers("a"), files.names("none")) == (["1.json", "b"], [1], [])
    with files.replacing("a/1.json") as file:
        file.write(b"second")
    with pytest.raises(KeyboardInterrupt), files.replacing("a/1.json") as file:  # noqa: PT012
        file.write(b"half")
        raise KeyboardInterrupt
    assert pickle.loads(pickle.dumps(files)).read("a/1.json") == b"second"
    files.delete("a")
    assert list(map(files.exists, ["a/1.json", "a/b/c", "ab"])) == [False, False, True]
    with pytest.raises(DamagedError, match="cannot read"):
        files.read("a/1.json")


def test_writers_that_race_get_different_numbers(files):
    with ThreadPoolExecutor(8) as pool:
        numbers = list(pool.map(lambda n: files.append("log", b"%d" % n), range(16)))
    assert [files.read(f"log/{number}.json") for number in numbers] == [
        b"%d" % n for n in range(16)
    ]


def test_a_write_whose_reply_is_lost_is_not_taken_for_anothers(s3, bucket):
    s3.replies_to_lose = 1
    assert (Bucket(bucket).append("log", b"once"), s3.replies_to_lose) == (1, 0)
    assert Bucket(bucket).numbers("log") == [1]


@pytest.fixture
def large(monkeypatch):
    """Content of three parts, each as small as S3 allows."""
    monkeypatch.setattr("gptclf.store.bucket.PART_BYTES", 5 * 2**20)
    return random.Random(0).randbytes(11 * 2**20)


def uploads(bucket):
    found = client().list_multipart_uploads(Bucket="tests", Prefix=split_uri(bucket)[1])
    return sorted(upload["Key"].split("/", 1)[1] for upload in found.get("Uploads", []))


def test_a_large_file_goes_in_parts_and_is_still_written_once(s3, bucket, large):
    files, contents = Bucket(bucket), [large, large[::-1]]
    s3.requests.clear()
    with ThreadPoolExecutor(2) as pool:
        won = list(pool.map(lambda content: files.create("weights", content), contents))
    assert sum("partNumber" in request for request in s3.requests) == 6
    assert (sorted(won), files.create("weights", large)) == ([False, True], False)
    assert files.read("weights") == contents[won.index(True)]
    s3.replies_to_lose = 1
    assert (files.create("other", large), s3.replies_to_lose, uploads(bucket)) == (True, 0, [])


def test_only_the_stores_abandoned_uploads_are_aborted(bucket, monkeypatch):
    files, keys = Bucket(bucket), ["bases/hash/model.safetensors", "theirs"]
    for key in keys:
        at = {"Bucket": "tests", "Key": files.prefix + key}
        at["UploadId"] = client().create_multipart_upload(**at)["UploadId"]
        client().upload_part(**at, PartNumber=1, Body=b"part")
    assert (files.clean_up(), uploads(bucket)) == ([], keys)
    monkeypatch.setattr("gptclf.store.bucket.SECONDS_UNTIL_UPLOAD_ABANDONED", -60)
    assert (files.clean_up(), uploads(bucket)) == ([f"{bucket}/{keys[0]}"], ["theirs"])


def test_an_idle_server_makes_one_request_a_poll_and_misses_no_move(job, s3, bucket, monkeypatch):
    monkeypatch.setattr(log, "SECONDS_BETWEEN_LISTINGS", 1e9)
    for name in "other", "toy", "toy":
        store, second = run_here(job, store=bucket, method="linear", name=name)
    catalog, signal = Catalog(store, find_default_base(store, None), CPU), log._signal

    def served():
        catalog.refresh()
        return catalog.versions()["toy"]

    def settle():
        for _ in range(log.LISTINGS_AFTER_SIGNAL):
            catalog.refresh()
        s3.requests.clear()
        catalog.refresh()
        assert s3.requests == [f"GET /{bucket.removeprefix('s3://')}/moved"]

    settle()
    roll_back(store, "toy")
    assert served() == 1
    settle()

    def dying(store):  # the server polls between the signal and the entry, and no signal follows
        monkeypatch.setattr(log, "_signal", lambda _: None)
        signal(store)
        assert served() == 1

    monkeypatch.setattr(log, "_signal", dying)
    promote(store, second)
    assert served() == 2
    settle()
    roll_back(store, "toy")  # with no signal at all, as by 0.3.0
    monkeypatch.setattr(log, "SECONDS_BETWEEN_LISTINGS", 0)
    assert served() == 1


def test_a_short_outage_is_waited_out(s3, bucket):
    s3.down = True
    threading.Timer(0.3, setattr, [s3, "down", False]).start()
    assert Bucket(bucket).create("key", b"content")


def test_versions_are_trained_promoted_rolled_back_and_served(job, bucket, own_home):
    store, first = run_here(job, store=bucket)
    run_here(job, store=bucket, seed=1)
    assert (live(store, "toy").version, roll_back(store, "toy").number) == (2, 1)
    assert first.latest_page() == f"{bucket}/classifiers/toy/versions/1/gate/1.html"
    assert not any(store.folder.names(f"scratch/{run}") for run in store.folder.names("scratch"))
    flip_last_byte(next(own_home.glob(".cache/gptclf/bases/*/model.safetensors")))
    assert Catalog(store, find_default_base(store, None), CPU).versions() == {"toy": 1}


def test_an_outage_is_no_refusal_and_a_server_goes_on(job, s3, bucket):
    run_here(job, store=bucket)
    store = Store.open(bucket, patient=False)
    version, catalog = store.version("toy"), Catalog(store, find_default_base(store, None), CPU)
    with s3.cut():
        for work in (catalog.refresh, lambda: gate_version(store, version)):
            with pytest.raises(UnreachableError, match=f"cannot reach {bucket}"):
                work()
    assert (catalog.versions(), version.reports()) == ({"toy": 1}, [1])


def test_a_base_that_was_uploaded_in_part_is_completed_by_the_next_run(job, bucket, tiny):
    weights = [file for file in tiny.files if file.suffix == ".safetensors"]
    Bucket(bucket).create_copies(f"bases/{tiny.hash}", weights)
    store, _ = run_here(job, store=bucket)
    assert set(store.folder.names(f"bases/{tiny.hash}")) == {file.name for file in tiny.files}


def test_a_server_that_would_overwrite_is_refused(bucket):
    def drop(params, **_):
        params.pop("IfNoneMatch", None)

    events, event = client(patient=True).meta.events, "provide-client-params.s3.PutObject"
    events.register(event, drop)
    try:
        with pytest.raises(InputError, match="ignores If-None-Match"):
            Store.open(bucket, create=True)
    finally:
        events.unregister(event, drop)


def test_wrong_places_are_named(s3, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", "no url")
        with pytest.raises(InputError, match="settings for S3"):
            client.__wrapped__()
    assert split_uri("s3://bucket/a/b/") == ("bucket", "a/b")
    with pytest.raises(InputError, match="bucket of s3://absent/store/log does not exist"):
        Bucket("s3://absent/store").read("log")
    with pytest.raises(InputError, match="which Ray deletes"):
        Store.open(tmp_path / "working_dir_files/_ray_pkg_1/gptclf-store", create=True)
