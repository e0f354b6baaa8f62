"""Prints the image's lock: gptclf's dependencies, at the versions in this environment."""

import re
import sys
import tomllib
from collections.abc import Iterable
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

HEADER = """\
# Written by `make lock` from .venv, so the image gets the versions that the tests ran with.
# constraints.txt pins torch, and torch chooses its CUDA libraries."""
_BY_VARIANT = re.compile(r"torch|triton|(nvidia|cuda)-.*")


def declared() -> list[Requirement]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    return [Requirement(line) for line in project["project"]["dependencies"]]


def pins(requirements: Iterable[Requirement]) -> dict[str, str]:
    waiting, seen = [(one, "") for one in requirements], set()
    while waiting:
        requirement, under = waiting.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": under}):
            continue
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += [(Requirement(r), extra) for r in distribution(name).requires or ()]
    names = sorted({name for name, _ in seen if not _BY_VARIANT.fullmatch(name)})
    return {name: distribution(name).version for name in names}


if __name__ == "__main__":
    if sys.version_info[:2] != (3, 14):
        sys.exit("The image has Python 3.14, so the lock must be made with it")
    print(HEADER, *(f"{name}=={version}" for name, version in pins(declared()).items()), sep="\n")
