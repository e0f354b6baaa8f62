import hashlib
import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from gptclf.errors import InputError
from gptclf.model.hub import locate_base, split_revision
from gptclf.serving.default_base import find_default_base
from gptclf.stages.export import export
from tests.support import GPTCLF, run_here, save_tiny_gpt

pytestmark = pytest.mark.slow

OLD, NEW = "1" * 40, "2" * 40
REVISIONS = {"main": NEW, "v1.0": OLD, "refs/pr/7": OLD, OLD: OLD, NEW: NEW}


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def hub(tiny_folder, tmp_path, monkeypatch):
    """A hub that has some/model at two commits, whose folders a test may change."""
    folders = {commit: shutil.copytree(tiny_folder, tmp_path / commit) for commit in (OLD, NEW)}
    (folders[NEW] / "model.safetensors").write_bytes(b"newer")
    state = SimpleNamespace(folder=folders[NEW], requests=[], fetched=[])

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path)
            path = urlsplit(self.path).path.removeprefix("/api/models").removeprefix("/some/model")
            _, kind, revision, *name = (path or "/revision/main").split("/", 3)
            if not (commit := REVISIONS.get(unquote(revision))):
                return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            files = {
                str(file.relative_to(folders[commit])): file.read_bytes()
                for file in folders[commit].rglob("*.*")
            }
            etags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
            if kind == "resolve":
                state.fetched += name
                return self.reply(
                    200, files[name[0]], {"ETag": etags[name[0]], "X-Repo-Commit": commit}
                )
            tree = [
                {"type": "file", "path": n, "size": len(files[n]), "oid": etags[n]} for n in files
            ]
            info = {
                "id": "some/model",
                "sha": commit,
                "siblings": [{"rfilename": n} for n in files],
            }
            return self.reply(200, json.dumps(tree if kind == "tree" else info).encode(), {})

        do_HEAD = do_GET

        def reply(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    with serving(Hub) as address:
        file_url = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield state


@pytest.mark.parametrize(
    "name", ["./nowhere", "/no/such/folder", "a/b/c", "two words", "a/b@", "a/b@../c", "a@b@c"]
)
def test_a_name_that_is_no_folder_and_no_id_is_refused(name):
    with pytest.raises(InputError, match="neither a folder nor"):
        locate_base(name)


@pytest.mark.parametrize(
    ("status", "code", "exit_code", "message"),
    [
        (404, "RepoNotFound", 2, "neither a folder nor on Hugging Face"),
        (403, "GatedRepo", 2, "is gated"),
        (418, "", 1, "could not download"),
    ],
)
def test_the_hubs_refusal_is_explained(tmp_path, status, code, exit_code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_HEAD = do_GET

    with serving(Hub) as address:
        env = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path)}
        command = [*GPTCLF, "baseline", "--base", "some/model"]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (exit_code, False)
    assert message in done.stderr


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/7", OLD])
def test_a_revision_is_pinned_and_then_needs_no_network(hub, revision):
    assert (locate_base("some/model") / "model.safetensors").read_bytes() == b"newer"
    assert locate_base(f"some/model@{revision}").name == OLD
    hub.requests.clear()
    assert (locate_base(f"some/model@{revision}").name, hub.requests) == (OLD, [])


@pytest.mark.parametrize("revision", ["v9", "3" * 40])
def test_a_missing_revision_is_named(hub, revision):
    with pytest.raises(InputError, match=f"has no branch, tag or commit '{revision}'"):
        locate_base(f"some/model@{revision}")


def test_a_folder_whose_name_has_an_at_sign_stays_a_folder(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert split_revision("some/model@v1.0") == ("some/model", "v1.0")
    (tmp_path / "some/model@v1.0").mkdir(parents=True)
    assert split_revision("some/model@v1.0") == ("some/model@v1.0", None)
    assert (str(locate_base("some/model@v1.0")), hub.requests) == ("some/model@v1.0", [])


def test_a_revision_is_inherited_served_and_exported(hub, job, tmp_path):
    run_here(job, base="some/model@v1.0")
    del job["base"]
    store, version = run_here(job, method="lora", gated=False)
    assert version.plan().base.id == find_default_base(store, None)[0] == "some/model@v1.0"
    export(store, version, tmp_path / "out")
    saved = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("some/model", "v1.0")


@pytest.mark.parametrize(
    ("removed", "added", "message"),
    [
        ("config.json", {"config.json": '{"model_type": "mamba"}'}, "mamba"),
        ("tokenizer.json", {}, "has no tokenizer"),
        ("tokenizer.json", {"tokenizer.model": "pieces"}, "python -c"),
        ("tokenizer.json", {"tokenizer.json": '{"model": {"vocab": {}}}'}, "is not usable"),
        ("", {"chat_template.jinja": "{% no_such_tag %}"}, "chat template failed"),
        ("model.safetensors", {"pytorch_model.bin": "pickle"}, "pickled weights"),
    ],
)
def test_a_base_is_refused_before_any_weights_are_fetched(hub, removed, added, message):
    if removed:
        (hub.folder / removed).unlink()
    for name, content in added.items():
        (hub.folder / name).write_text(content)
    for _ in range(2):  # the second time, the small files are in the cache
        with pytest.raises(InputError, match=message):
            locate_base("some/model")
    assert "config.json" in hub.fetched
    assert [name for name in hub.fetched if name.endswith((".safetensors", ".bin"))] == []


def test_only_the_files_that_are_read_are_fetched(hub):
    shutil.rmtree(hub.folder)
    save_tiny_gpt(hub.folder, family="llama")
    (hub.folder / "additional_chat_templates").mkdir()
    (hub.folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    needed = {str(file.relative_to(hub.folder)) for file in hub.folder.rglob("*.*")}
    for name in ("consolidated.safetensors", "tokenizer.model", "pytorch_model.bin"):
        (hub.folder / name).write_text("unused")
    locate_base("some/model", weights=False)
    assert set(hub.fetched) == {name for name in needed if "safetensors" not in name}
    locate_base("some/model")
    assert set(hub.fetched) == needed


def test_a_timeout_of_many_years_does_not_stop_a_download(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert locate_base("some/model@v1.0").name == OLD
