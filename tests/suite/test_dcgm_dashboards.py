"""A real Prometheus scrapes /metrics/dcgm, and answers what a dashboard made for dcgm-exporter asks."""

import subprocess

import pytest
from backends import Prometheus, api, query, serve_fleet
from harness import Node, eventually, fetch, tool

TOKEN = "a-token-that-is-long-enough-0123456789"
# dcgm-exporter's default series, but for DCGM_FI_DEV_VGPU_LICENSE_STATUS.
DEFAULTS = """DEV_SM_CLOCK DEV_MEM_CLOCK DEV_MEMORY_TEMP DEV_GPU_TEMP DEV_POWER_USAGE DEV_TOTAL_ENERGY_CONSUMPTION
DEV_PCIE_REPLAY_COUNTER DEV_GPU_UTIL DEV_MEM_COPY_UTIL DEV_ENC_UTIL DEV_DEC_UTIL DEV_XID_ERRORS DEV_FB_FREE DEV_FB_USED
DEV_FB_RESERVED DEV_NVLINK_BANDWIDTH_TOTAL DEV_UNCORRECTABLE_REMAPPED_ROWS DEV_CORRECTABLE_REMAPPED_ROWS
DEV_ROW_REMAP_FAILURE PROF_GR_ENGINE_ACTIVE PROF_PIPE_TENSOR_ACTIVE PROF_DRAM_ACTIVE PROF_PCIE_TX_BYTES
PROF_PCIE_RX_BYTES""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def scraped():
    with Node() as node, Prometheus() as backend:
        node.drive(
            {
                "gpus": 2,
                "gpu*.gpm": 1,
                "gpu*.nvlink_tx_mib_s": 1000,
                "gpu*.power_mw": 300_000,
                "gpu0.util": 85,
                "gpu1.util": 15,
            }
        )
        (node.dir / "token").write_text(TOKEN)
        node.serve("--host-name", "node-a", "--token-file", node.dir / "token")
        target = {"static_configs": [{"targets": [f"127.0.0.1:{node.port}"]}], "scrape_interval": "1s"}
        target |= {"job_name": "dcgm", "metrics_path": "/metrics/dcgm", "authorization": {"credentials": TOKEN}}
        backend.start(scrapes=[target])
        eventually(lambda: query(backend, "count_over_time(DCGM_FI_PROF_PIPE_TENSOR_ACTIVE[1m]) > 3"), within=60)
        yield node, backend


def values(backend, expression, label="gpu"):
    return {row["metric"].get(label): float(row["value"][1]) for row in query(backend, expression)}


def test_every_default_series_is_there_with_the_labels_that_dashboards_select_by(scraped):
    node, backend = scraped
    [instance] = api(backend, "series", **{"match[]": 'DCGM_FI_DEV_GPU_TEMP{gpu="0"}'})
    for name in DEFAULTS:
        panel = f'DCGM_FI_{name}{{instance=~"{instance["instance"]}", gpu=~"0|1", Hostname="node-a"}}'
        rows = eventually(lambda: query(backend, panel))  # noqa: B023
        assert [row["metric"]["device"] for row in rows] == ["nvidia0", "nvidia1"], name
        assert rows[0]["metric"].keys() >= {"UUID", "modelName", "pci_bus_id", "hostname", "DCGM_FI_DRIVER_VERSION"}
    assert fetch(f"{node.url}/metrics/dcgm")[0] == 401


def test_panels_show_the_readings_in_the_exporters_units(scraped):
    node, backend = scraped
    assert values(backend, "sum(DCGM_FI_DEV_POWER_USAGE)") == {None: 600}
    assert values(backend, "avg by (Hostname) (DCGM_FI_DEV_GPU_UTIL)", "Hostname") == {"node-a": 50}
    assert values(backend, "100 * DCGM_FI_PROF_GR_ENGINE_ACTIVE") == pytest.approx({"0": 85, "1": 15})
    total = "DCGM_FI_DEV_FB_USED + DCGM_FI_DEV_FB_FREE + DCGM_FI_DEV_FB_RESERVED"
    assert values(backend, total) == values(backend, "DCGM_FI_DEV_FB_TOTAL") != {}
    assert values(backend, "DCGM_FI_DEV_XID_ERRORS > 0") == {}
    node.drive({"gpu1.xids": "48"})
    eventually(lambda: values(backend, "DCGM_FI_DEV_XID_ERRORS > 0", "err_code") == {"48": 48})


def test_a_fleet_answers_from_nodes_that_are_only_scraped(scraped):
    with Node() as hub:
        serve_fleet(hub, scraped[1].url)
        rows = hub.ask("gpus")["devices"]
        assert [(row["host"], row["gpu_utilization_percent"]) for row in rows] == [("node-a", 85), ("node-a", 15)]
        assert hub.ask("peak", window="1m")["resolution_seconds"] == 1


def test_a_gpu_in_mig_mode_shows_as_its_instances(node):
    node.drive({"gpu0.mig": 1, "gpu0.mig0": "3g.40gb 1 0 40000 300", "gpu0.mig1": "1g.10gb 9 0 10000 20"})
    node.serve()
    text = eventually(lambda: "DCGM_FI_DEV_FB_USED" in (text := fetch(f"{node.url}/metrics/dcgm")[1]) and text)
    checked = subprocess.run([tool("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    assert "parsing error" not in checked.stderr
    instances = node.ask("gpus")["devices"]
    for name, field in (("FB_USED", "memory_used_mib"), ("POWER_USAGE", "power_draw_watts")):
        lines = [line for line in text.splitlines() if line.startswith(f"DCGM_FI_DEV_{name}{{")]
        assert [float(line.split()[-1]) for line in lines] == [instance[field] for instance in instances]
        for line, instance in zip(lines, instances, strict=True):
            assert f'UUID="{instance["parent_gpu"]}"' in line and f'GPU_I_PROFILE="{instance["mig_profile"]}"' in line
