import signal
import subprocess
import sys

import pytest

SWALLOWS = """
import os, time
try:
    for _ in range({signals}):
        os.kill(os.getpid(), {number})
    time.sleep({seconds})
except BaseException:
    {then}
"""
PROGRAM = """
import os, signal, time
from gptclf.process import interruptible

class Finalized:
    def __del__(self):
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1)

signal.signal(signal.SIGINT, {before})
try:
    with interruptible():
        {body}
        time.sleep({seconds})
except KeyboardInterrupt:
    print("stopped")
"""


def printed(folder, body, before="signal.default_int_handler", seconds=20):
    code = PROGRAM.format(body=body, before=before, seconds=seconds)
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_import_that_swallows_everything_does_not_swallow_a_stop(tmp_path, number):
    module = SWALLOWS.format(signals=1, number=int(number), seconds=0.1, then="pass")
    (tmp_path / "greedy.py").write_text(module)
    assert printed(tmp_path, "import greedy") == "stopped"


def test_a_second_signal_stops_an_import_that_is_stuck(tmp_path):
    module = SWALLOWS.format(signals=50, number=int(signal.SIGINT), seconds=600, then="raise")
    (tmp_path / "stuck.py").write_text(module)
    assert printed(tmp_path, "import stuck") == "stopped"


def test_a_stop_that_lands_in_a_finalizer_is_raised_again(tmp_path):
    assert printed(tmp_path, "Finalized()") == "stopped"


def test_ctrl_c_stays_ignored_in_the_background(tmp_path):
    body = "os.kill(os.getpid(), signal.SIGINT)"
    assert printed(tmp_path, body, before="signal.SIG_IGN", seconds=0.1) == ""
