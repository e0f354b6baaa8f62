"""Sends a run to a cluster through the Ray Jobs API, and follows it to its end."""

import json
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import yaml

from gptclf.cluster.connect import environment
from gptclf.errors import GptclfError, InputError, UnreachableError, first_line
from gptclf.progress import Reporter
from gptclf.records.config import STANDARD_INPUT, RunConfig, is_uri
from gptclf.stages.inputs import name_of

MAX_UPLOAD_BYTES = 500 * 10**6  # Ray passes them through the head's memory, and takes 512 MiB
SECONDS_OF_PATIENCE = 120.0  # with a head that has stopped answering
_FILES = ("data", "validation", "test", "corrections", "unlabelled", "pinned", "mix_data", "suite")


class Cluster:
    """The token is found as Ray finds it: $RAY_AUTH_TOKEN, $RAY_AUTH_TOKEN_PATH or ~/.ray."""

    def __init__(self, address: str, reporter: Reporter) -> None:
        if not address.startswith(("http://", "https://")):
            raise InputError("--address must be the URL of Ray's API, such as http://HOST:8265")
        self.address = address.rstrip("/")
        self.reporter = reporter
        self.settings = {
            # Ray would let $RAY_ADDRESS override the argument, and send the data elsewhere.
            "RAY_API_SERVER_ADDRESS": self.address,
            "RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES": "",  # a class may be called venv
        }
        token = any(os.environ.get(name) for name in ("RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"))
        if token or Path.home().joinpath(".ray/auth_token").exists():
            self.settings["RAY_AUTH_MODE"] = os.environ.get("RAY_AUTH_MODE", "token")
        with self._asking():
            from ray.job_submission import JobSubmissionClient

            from gptclf.cluster import patches

            patches.quiet_job_client()
            self.client = JobSubmissionClient(self.address)

    def submit(self, config: RunConfig) -> str:
        """Upload the run's files, start the job and return its id."""
        job = f"gptclf-{name_of(config)}-{uuid4().hex[:8]}"
        # The second place is for a cluster on this machine that was started outside the venv.
        path = f'PATH="$PATH":{shlex.quote(str(Path(sys.executable).parent))}'
        command = f"{path} exec gptclf run --address auto --config job.yaml --json"
        with tempfile.TemporaryDirectory() as folder:
            pack(config, Path(folder), self.reporter)
            with self._asking():
                self.client.submit_job(
                    entrypoint=command, submission_id=job, runtime_env={"working_dir": folder}
                )
        return job

    def follow(self, job: str) -> tuple[int, dict[str, Any]]:
        """Show the job's log, and return its exit code and what `run --json` printed."""
        shown, result, heard = 0, dict[str, Any](), time.monotonic()
        while True:
            try:
                with self._asking():
                    info = self.client.get_job_info(job)
                    ended = info.status.is_terminal()
                    log = self.client.get_job_logs(job) if info.driver_agent_http_address else ""
            except UnreachableError as error:
                if time.monotonic() - heard > SECONDS_OF_PATIENCE:
                    raise UnreachableError(f"{error}. The job {job} may still be running") from None
            else:
                heard = time.monotonic()
                lines = log.split("\n")[:-1]  # the last is empty, or still being written
                for line in lines[shown:]:
                    if (found := _result(line)) is None:
                        self.reporter.say(line)
                    result = found or result
                shown = max(shown, len(lines))
                if ended:
                    return _exit_code(job, info), result
            time.sleep(0.5)

    def stop(self, job: str) -> None:
        with self._asking():
            self.client.stop_job(job)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        with environment(self.settings):  # Ray reads some of them as it is imported
            from ray.exceptions import AuthenticationError

        try:
            with environment(self.settings):
                yield
        except (AuthenticationError, OSError, RuntimeError, ValueError) as error:
            cause = first_line(error)
            if isinstance(error, AuthenticationError) or cause.startswith("Authentication"):
                raise InputError(
                    f"Ray at {self.address} wants its token: set RAY_AUTH_TOKEN to the cluster's"
                ) from None
            if "status code 404" in cause:
                raise InputError(f"Ray at {self.address} does not know it: {cause}") from None
            raise UnreachableError(f"cannot reach Ray at {self.address}: {cause}") from None


def pack(config: RunConfig, folder: Path, reporter: Reporter) -> None:
    """Write job.yaml, and beside it copies of the files of this machine that it names.

    It has exactly the settings that were given, because the job inherits the others.
    """
    values = config.model_dump(mode="json", exclude_unset=True)
    size = 0

    def carried(location: str, key: str) -> str:
        nonlocal size
        path = Path(location)
        if location == STANDARD_INPUT:
            raise InputError("a job cannot read this machine's standard input: give a file")
        if is_uri(location):
            return location
        if not path.exists():
            reporter.say(f"{path} is not on this machine, so the cluster's head must have it")
            return location
        size += sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
        if size > MAX_UPLOAD_BYTES:
            raise InputError(
                f"with {path.name}, the upload passes {MAX_UPLOAD_BYTES:,} bytes: "
                "put the data on S3"
            )
        (folder / key).mkdir()  # so that each keeps its name, which can be a format or a category
        name = f"{key}/{path.resolve().name if path.name == '..' else path.name}"
        if path.is_dir():  # without hidden files: Ray would leave out what a .gitignore lists
            shutil.copytree(path, folder / name, ignore=shutil.ignore_patterns(".*"))
        else:
            shutil.copyfile(path, folder / name)
        return name

    values |= {key: carried(values[key], key) for key in _FILES if values.get(key)}
    if config.cases:
        values["cases"] = [carried(str(path), f"cases-{n}") for n, path in enumerate(config.cases)]
    if "base" in values and Path(config.base).is_dir():  # too large to send
        values["base"] = str(Path(config.base).absolute())
    if store := config.store or os.environ.get("GPTCLF_STORE"):
        values["store"] = store if is_uri(store) else str(Path(store).expanduser().absolute())
    (folder / "job.yaml").write_text(yaml.safe_dump(values), encoding="utf-8")


def _result(line: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(line)) if line.startswith(('{"name": ', '{"error": ')) else None
    except ValueError:
        return None


def _exit_code(job: str, info: Any) -> int:
    """Ray's own command gives 1 for a refusal, and 0 for a job that was stopped."""
    if info.status == "SUCCEEDED":
        return 0
    if info.status == "STOPPED":
        raise GptclfError(f"the job {job} was stopped before it finished")
    if (code := info.driver_exit_code) in (1, 2, 3):
        return int(code)
    cause = first_line(info.message or "")
    hint = ". Is gptclf installed on the cluster?" if code == 127 else ""
    raise GptclfError(f"the job {job} crashed: {cause}{hint}")
