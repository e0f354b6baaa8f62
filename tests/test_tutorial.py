"""Runs the commands of docs/tutorial.md in order, with a tiny base in the place of GPT-2."""

import csv
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from gptclf.store.live import live
from gptclf.store.store import Store
from tests.support import ROOT

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/tutorial.md").read_text()
STEPS = re.findall(r"```sh\n(.*?)```\n\n```text\n(.*?)```", PAGE, re.DOTALL)
# What depends on the base: its hash and width, the scores, and the counts of cases and of flips.
VARIES = r"(?<=\()[0-9a-f]{12}|768|\d+\.\d\d+|\d+\.\d(?= to |\))|\d+(?= (?:unch|of the c|won|lost))"


def as_pattern(shown):
    """Match a whole line that the page shows, in which `...` stands for anything."""
    parts = [re.split(VARIES, part) for part in " ".join(shown.split()).split("...")]
    return ".*".join(r"[\w.]+".join(map(re.escape, fixed)) for fixed in parts)


def test_the_tutorial_does_what_it_says(gptclf, job, tmp_path, monkeypatch):
    assert len(STEPS) == PAGE.count("```sh")
    (tmp_path / "gptclf").symlink_to(ROOT / "gptclf")
    base, suite = job["base"], job["suite"]
    # Only the first run is given these, so the later ones must inherit them.
    tiny = {"inspect": ["--base", base], "run": ["--base", base, "--suite", suite]}
    runs = []
    for commands, shown in STEPS:
        printed = ""
        for command in commands.splitlines():
            program, *words = shlex.split(command)
            if program == "cd":
                monkeypatch.chdir(words[0])
            elif program == "gptclf":
                code, output, progress = gptclf(*words, *tiny.pop(words[0], []))
                printed += progress + output
                if words[0] == "run":
                    runs.append((code, live(Store.of(None), "messages").version))
                else:
                    assert code == 0, printed
            else:
                subprocess.run(command, shell=True, check=True)
        printed = printed.replace(f"base {base}; suite {suite}; ", "").replace(base, "gpt2")
        lines = [" ".join(line.split()) for line in printed.splitlines()]
        for line in shown.splitlines():
            assert any(re.fullmatch(as_pattern(line), found) for found in lines), (line, printed)

    assert runs == [(0, 1), (3, 1), (0, 3)]  # each run's exit code, and the version then live
    with Path("scored.csv").open(newline="") as file:
        assert next(csv.reader(file)) == [
            "text",
            "label",
            "predicted_label",
            "confidence",
            "novelty",
        ]
    report = Path("gptclf-store/classifiers/messages/versions/1/gate/1.html").read_text()
    sections = re.search(r"\| Section \|.*\n.*\n((?:\|.*\n)+)", PAGE)[1]
    for section in re.findall(r"^\| (.+?) \|", sections, re.MULTILINE):
        assert f"<h2>{section}</h2>" in report

    # After the release, version 1 stays live until the next run passes.
    assert live(Store.of(None), "messages").version == 1
    assert gptclf("run", "messages.csv", "--reset", "minimums")[0] == 0
    assert live(Store.of(None), "messages").version == 4
    assert Store.of(None).version("messages", 4).plan().minimums == {}
