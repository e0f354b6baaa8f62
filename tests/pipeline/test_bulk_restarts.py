import subprocess
import sys

# In a process of its own, because importing Ray here would keep later tests from confining it.
PROGRAM = """
from ray.exceptions import RayActorError
from gptclf.pipeline.bulk import with_restarts
from gptclf.progress import SILENT

def attempt():
    print("attempt")
    raise RayActorError

with_restarts(attempt, SILENT)
"""


def test_bulk_prediction_gives_up_when_it_goes_on_losing_workers():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.stdout.split() == ["attempt"] * 4
    assert "goes on losing workers" in done.stderr
