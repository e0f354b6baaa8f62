"""The compose file as Docker Compose reads it, which takes no engine."""

import json
import os
import secrets
import subprocess

from tests.support import ROOT, program

VARIABLES = {
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "GPTCLF_API_KEY": secrets.token_hex(16),
    "GPTCLF_BASE": "gpt2",
}


def configure(**changes):
    command = [program("docker-compose"), "--file", ROOT / "docker/compose.yaml", "--profile=job"]
    command += ["--env-file", os.devnull, "config", "--format=json"]
    env = os.environ | VARIABLES | changes
    return subprocess.run(command, env=env, capture_output=True, text=True)


def services():
    done = configure()
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]
