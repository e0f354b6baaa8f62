"""Trains on the built-in sample, serves the result, and asks the router two things."""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from typing import Any

GPTCLF = [sys.executable, "-m", "gptclf"]
MESSAGES = ["You have won a free phone! Reply now to claim it", "Shall we meet at the cafe at six?"]
PROMPT = "The best way to learn a language is"

_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def ask(url: str, body: object = None) -> Any:
    with _open(url, None if body is None else json.dumps(body).encode(), timeout=60) as response:
        return json.load(response)


def wait_until_ready(server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        try:
            ask(f"{url}/health")
            return
        except OSError:
            time.sleep(0.2)
    sys.exit("The server did not start.")


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as store:
        run = [*GPTCLF, "run", "--address", "local", "--name", "spam", "--store", store]
        if code := subprocess.Popen(run).wait():
            sys.exit(code)
        print("The sample is tiny and model-written: its accuracy says nothing.\n", flush=True)
        with subprocess.Popen([*GPTCLF, "serve", "--port", str(port), "--store", store]) as server:
            try:
                wait_until_ready(server, url)
                answers = ask(f"{url}/classify", {"input": MESSAGES})["data"]
                completion = ask(f"{url}/v1/completions", {"prompt": PROMPT, "max_tokens": 12})
            finally:
                server.terminate()
    print("\nPOST /classify, answered by the new head:")
    for message, answer in zip(MESSAGES, answers, strict=True):
        print(f"  {answer['label']:<4} {max(answer['probs']):.0%}  {message}")
    print("POST /v1/completions, answered by the untouched base:")
    print(f"  {PROMPT}{completion['choices'][0]['text'].rstrip()}")


if __name__ == "__main__":
    main()
