"""Compose, the image and the Collector's example, as far as they can be checked without a container engine."""

import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from harness import BINARY, ROOT, eventually, fetch, tool

DEPLOY = ROOT / "deploy"


def services(profile):
    command = [tool("docker-compose"), "--file", DEPLOY / "compose/compose.yaml", "--profile", profile, "config"]
    return json.loads(subprocess.run([*command, "--format=json"], stdout=subprocess.PIPE, check=True).stdout)[
        "services"
    ]


@pytest.mark.parametrize("profile", ["gpu", "demo"])
def test_compose_mounts_files_that_exist_and_publishes_on_loopback_only(profile):
    for service in services(profile).values():
        assert all(Path(volume["source"]).exists() for volume in service["volumes"] if volume["type"] == "bind")
        assert all(port["host_ip"] == "127.0.0.1" for port in service["ports"])


def test_the_demo_profiles_settings_bring_data_to_its_backend_without_a_gpu(node, victoria_metrics):
    stack = services("demo")
    assert not any(service.get("deploy") for service in stack.values())
    flags = [flag for flag in stack["victoriametrics"]["command"] if not flag.startswith("-storageDataPath")]
    victoria_metrics.start(*flags)
    settings = {
        name: value.replace("http://victoriametrics:8428", victoria_metrics.url)
        for name, value in stack["demo"]["environment"].items()
    }
    del node.env["LD_LIBRARY_PATH"]
    node.spawn(
        BINARY, *stack["demo"]["command"], env=node.env | settings | {"GPULORE_LISTEN": f"127.0.0.1:{node.port}"}
    )

    def has_arrived():
        victoria_metrics.flush()
        return "hw_power_watts" in fetch(f"{victoria_metrics.url}/api/v1/label/__name__/values")[1]

    eventually(has_arrived, within=180)


def test_grafana_is_provisioned_with_the_backend_and_the_dashboards():
    stack = services("demo")
    mounts = {volume["target"]: Path(volume["source"]) for volume in stack["grafana"]["volumes"]}

    def provisioned(kind):
        return yaml.safe_load(mounts[f"/etc/grafana/provisioning/{kind}/gpulore.yaml"].read_text())

    backend = f"http://victoriametrics:{stack['victoriametrics']['ports'][0]['target']}"
    assert provisioned("datasources")["datasources"][0]["url"] == backend
    home = Path(stack["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert provisioned("dashboards")["providers"][0]["options"]["path"] == str(home.parent)
    assert (mounts[str(home.parent)] / home.name).exists()


def test_the_image_and_the_chart_keep_up_with_the_package():
    package = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]
    assert f"FROM rust:{package['rust-version']}-" in (DEPLOY / "Dockerfile").read_text()
    assert yaml.safe_load((DEPLOY / "helm/gpulore/Chart.yaml").read_text())["appVersion"] == package["version"]


def test_every_setting_that_is_deployed_is_one_that_gpulore_reads():
    known = subprocess.run([BINARY, "serve", "--help"], capture_output=True, text=True, check=True).stdout
    texts = [path.read_text() for path in DEPLOY.rglob("*") if path.is_file()]
    used = {name for text in texts for name in re.findall(r"(GPULORE_[A-Z_]+)[=:,\n]", text)}
    # The prolog and the epilog read this one themselves.
    used.remove("GPULORE_SLURM_SETTINGS")
    assert used and used <= {f"GPULORE_{flag.upper().replace('-', '_')}" for flag in re.findall(r"--([a-z-]+)", known)}


def test_the_collectors_pipelines_use_exactly_the_components_that_it_defines():
    config = yaml.safe_load((DEPLOY / "collector/config.yaml").read_text())
    for kind in ("receivers", "processors", "exporters"):
        assert {name for line in config["service"]["pipelines"].values() for name in line[kind]} == set(config[kind])
