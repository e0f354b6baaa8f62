"""Runs the commands of docs/tutorial.md in order, with a tiny base in the place of GPT-2."""

import csv
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from gptclf.serving.review import ReviewLog
from gptclf.store.live import live
from gptclf.store.store import Store
from tests.monitoring.harness import listening
from tests.serving.harness import start
from tests.support import ROOT

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/tutorial.md").read_text()
STEPS = re.findall(r"```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?", PAGE, re.DOTALL)
# What depends on the base: its hash and width, the scores, and the counts of cases and of flips.
VARIES = r"(?<=\()[0-9a-f]{12}|768|\d+\.\d\d+|\d+\.\d(?= to |\))|\d+(?= (?:unch|of the c|won|lost))"
VARIES += r'|(?<=novelty":)[\d.]+|(?<=} )0\.0|\+(?=\d)[\d.]+'  # and novelty, and the words' weights


def as_pattern(shown):
    """Match a whole line that the page shows, in which `...` stands for anything."""
    parts = [re.split(VARIES, part) for part in " ".join(shown.split()).split("...")]
    return ".*".join(r"[-+\w.]+".join(map(re.escape, fixed)) for fixed in parts)


class Background:
    """`gptclf serve ... &`, as a replica on a free port. Other tests start it on Ray."""

    def __init__(self, options, cleanup):
        assert options[::2] == ["--review-log", "&"]
        self.review = ReviewLog(Path(options[1]).absolute())
        self.server = start(Store.of(None), review=self.review).server
        self.address = f"127.0.0.1:{cleanup.enter_context(listening(self.server.api))}"

    def catch_up(self):
        """Do what a replica does every second."""
        self.server.catalog.refresh()
        self.review.flush()


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


def test_the_tutorial_does_what_it_says(gptclf, job, tmp_path, monkeypatch, cleanup):
    assert len(STEPS) == PAGE.count("```sh")
    (tmp_path / "gptclf").symlink_to(ROOT / "gptclf")
    base, suite = job["base"], job["suite"]
    # Only the first run is given these, so the later ones must inherit them.
    tiny = {name: ["--base", base] for name in ("inspect", "audit", "run")}
    tiny["run"] += ["--suite", suite]
    runs, background = [], None
    for commands, shown in STEPS:
        printed = ""
        for command in commands.splitlines():
            program, *words = shlex.split(command)
            if program == "cd":
                monkeypatch.chdir(words[0])
            elif program == "sleep":
                background.catch_up()
            elif program == "kill":
                cleanup.close()
            elif (program, words[0]) == ("gptclf", "serve"):
                background = Background(words[1:], cleanup)
            elif program == "gptclf":
                code, output, progress = gptclf(*words, *tiny.pop(words[0], []))
                printed += progress + output
                if words[0] == "run":
                    runs.append((code, live(Store.of(None), "messages").version))
                else:
                    assert code == 0, printed
            else:
                if background:
                    background.review.flush()
                own = command.replace("localhost:8000", background.address if background else "")
                printed += subprocess.check_output(own, shell=True, text=True) + "\n"
        printed = printed.replace(f"base {base}; suite {suite}; ", "").replace(base, "gpt2")
        lines = [" ".join(line.split()) for line in printed.splitlines()]
        for line in shown.splitlines():
            assert any(re.fullmatch(as_pattern(line), found) for found in lines), (line, printed)

    assert runs == [
        (0, 1),
        (3, 1),
        (0, 3),
        (0, 1),
    ]  # each run's exit code, and the version then live
    with Path("scored.csv").open(newline="") as file:
        assert next(csv.reader(file))[2:] == ["predicted_label", "confidence", "novelty"]
    report = Path("gptclf-store/classifiers/messages/versions/1/gate/1.html").read_text()
    sections = re.search(r"\| Section \|.*\n.*\n((?:\|.*\n)+)", PAGE)[1]
    for section in re.findall(r"^\| (.+?) \|", sections, re.MULTILINE):
        assert f"<h2>{section}</h2>" in report

    assert live(Store.of(None), "messages").version == 4
    assert gptclf("prepare", "messages.csv", "--reset", "minimums")[0] == 0
    plan = Store.of(None).version("messages", 5).plan()
    assert (plan.minimums, plan.inherited.count("corrections"), plan.spec.labels[0]) == (
        {},
        1,
        "personal",
    )
