"""Commands as users run them, and a way to see every process that they start."""

import json
import signal
import subprocess
from contextlib import contextmanager, suppress

import httpx
import psutil

from tests.support import GPTCLF, eventually


class Command:
    def __init__(self, arguments, log, **options):
        self.log = log
        self.started = set()
        with log.open("w") as errors, log.with_suffix(".out").open("w") as output:
            self.process = psutil.Popen(
                list(map(str, arguments)),
                stdout=output,
                stderr=errors,
                start_new_session=True,
                # A shell starts background work with Ctrl-C ignored, and children inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                **options,
            )

    @property
    def progress(self):
        return self.log.read_text()

    @property
    def output(self):
        return self.log.with_suffix(".out").read_text()

    def running(self):
        with suppress(psutil.Error):
            self.started |= set(self.process.children(recursive=True))
        return self.process.poll() is None

    def until(self, condition):
        def reached():
            assert self.running(), self.progress + self.output
            return condition()

        return eventually(reached)

    def wait(self):
        eventually(lambda: not self.running(), seconds=300)
        return self.process.returncode

    def left_behind(self):
        alive = []
        for process in self.started:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def listening_on(self):
        addresses = set()
        for process in [self.process, *self.left_behind()]:
            with suppress(psutil.NoSuchProcess):
                sockets = process.net_connections()
                addresses |= {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
        return {address.removeprefix("::ffff:") for address in addresses}


@contextmanager
def started(arguments, log, **options):
    command = Command(arguments, log, **options)
    try:
        yield command
    finally:
        if command.running():
            command.process.terminate()
            command.wait()
        for process in command.left_behind():
            with suppress(psutil.NoSuchProcess):
                process.kill()


def gptclf(*arguments, program=GPTCLF, **options):
    """The exit code, the JSON output and the progress of a whole command."""
    command = [*program, *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout), done.stderr


def healthy(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False
