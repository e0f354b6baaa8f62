from pathlib import Path

import pytest
import yaml

from tests.deploy.compose import VARIABLES, configure, services
from tests.support import ROOT


def test_ports_are_published_on_loopback_only():
    ports = [port for service in services().values() for port in service.get("ports", [])]
    assert [port.get("host_ip") for port in ports] == ["127.0.0.1"] * 4


@pytest.mark.parametrize("name", VARIABLES)
def test_nothing_starts_with_an_empty_variable(name):
    done = configure(**{name: ""})
    assert done.returncode
    assert f"{name} is missing a value" in done.stderr


def test_prometheus_finds_its_targets_rules_and_key():
    found = services()
    mounts = {one["target"]: one["source"] for one in found["prometheus"]["volumes"]}
    config = yaml.safe_load(Path(mounts["/etc/prometheus/prometheus.yml"]).read_text())
    assert [mounts[file] for file in config["rule_files"]] == [str(ROOT / "monitoring/alerts.yaml")]
    for scrape in config["scrape_configs"]:
        name, port = scrape["static_configs"][0]["targets"][0].split(":")
        assert found[name]["ports"][0]["target"] == int(port)
    (secret,) = found["prometheus"]["secrets"]
    assert config["scrape_configs"][-1]["authorization"]["credentials_file"] == secret["target"]
