from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from docker.lock import declared, pins
from tests.support import ROOT


def unmet(requirements):
    lines = (ROOT / "docker/requirements.lock").read_text() + (ROOT / "constraints.txt").read_text()
    pinned = dict(line.split("==") for line in lines.splitlines() if not line.startswith("#"))
    return [
        one.name
        for one in requirements
        if not (version := pinned.get(canonicalize_name(one.name))) or version not in one.specifier
    ]


def test_the_lock_meets_every_declared_dependency():
    assert unmet(declared()) == [], "run `make lock`"
    assert unmet([Requirement("pytest"), Requirement("numpy<1")]) == ["pytest", "numpy"]


def test_pins_follow_extras_and_leave_torch_to_the_constraints():
    assert "pyarrow" not in pins([Requirement("ray")])
    found = pins([Requirement("ray[data]"), Requirement("torch")])
    assert {"ray", "pyarrow", "sympy"} <= set(found)
    assert "torch" not in found
