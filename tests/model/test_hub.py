import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gptclf.errors import InputError
from gptclf.model import checkpoint
from gptclf.model.hub import locate_base
from tests.support import GPTCLF

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["./nowhere", "/no/such/folder", "a/b/c", "two words"])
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

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        command = [*GPTCLF, "baseline", "--base", "some/model"]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        hub.shutdown()
    assert (done.returncode, "Traceback" in done.stderr) == (exit_code, False)
    assert message in done.stderr


def test_a_tokenizer_is_refused_before_any_weights_are_fetched(tiny_folder, tmp_path, monkeypatch):
    fetched = []

    def download(base, allow_patterns, local_files_only=False):
        if local_files_only:
            raise FileNotFoundError
        fetched.extend(allow_patterns)
        return tmp_path

    shutil.copy(tiny_folder / "config.json", tmp_path)
    monkeypatch.setattr(checkpoint, "snapshot_download", download)
    with pytest.raises(InputError, match="has no tokenizer"):
        locate_base("some/model")
    assert [name for name in fetched if "safetensors" in name] == []
