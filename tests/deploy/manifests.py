"""The manifests as Kustomize renders them, and ways to find things in them."""

import copy
import os
import subprocess
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from tests.support import ROOT, program

VARIANTS = ["cpu", "gpu", "gpu+s3"]
CLUSTERS = {"RayJob": "rayClusterSpec", "RayService": "rayClusterConfig"}


@cache
def _rendered(variant):
    overlay, *components = variant.split("+")
    with TemporaryDirectory() as folder:  # a user's own overlay, as the docs show it
        k8s = os.path.relpath(ROOT / "k8s", folder)
        own = {"resources": [f"{k8s}/overlays/{overlay}"]}
        own["components"] = [f"{k8s}/components/{name}" for name in components]
        Path(folder, "kustomization.yaml").write_text(yaml.safe_dump(own))
        text = subprocess.check_output([program("kubectl"), "kustomize", folder], text=True)
    return list(yaml.safe_load_all(text))


def render(variant):
    return copy.deepcopy(_rendered(variant))


def spec(objects, kind, name=None):
    (found,) = (o for o in objects if o["kind"] == kind and name in (None, o["metadata"]["name"]))
    return found["spec"]


def cluster(objects, kind):
    return spec(objects, kind)[CLUSTERS[kind]]


def serve_config(objects):
    return yaml.safe_load(spec(objects, "RayService")["serveConfigV2"])


def templates(objects):
    """Every pod template, by a name such as "rayjob-head"."""
    found = {
        "exporter": spec(objects, "Deployment")["template"],
        "submitter": spec(objects, "RayJob")["submitterPodTemplate"],
    }
    for kind in CLUSTERS:
        ray = cluster(objects, kind)
        for group in [ray["headGroupSpec"], *ray["workerGroupSpecs"]]:
            found[f"{kind.lower()}-{group.get('groupName', 'head')}"] = group["template"]
    return found


def container(objects, template):
    return templates(objects)[template]["spec"]["containers"][0]


def variables(container):
    return {variable["name"]: variable for variable in container.get("env", [])}
