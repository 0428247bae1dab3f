"""What the tests and benchmarks of the export, the dashboards and the fleet share."""

import json
import subprocess
import urllib.parse
from collections.abc import Sequence
from typing import Any

from harness import BINARY, Node, Sandbox, VictoriaMetrics, eventually, fetch, free_port, tool


class Prometheus(Sandbox):
    """A real Prometheus 3. Debian's build takes no OTLP, so vmagent passes that on as remote write."""

    program = "prometheus3"

    def __init__(self) -> None:
        super().__init__()
        self._relay = f"127.0.0.1:{free_port()}"
        self.otlp_url = f"http://{self._relay}/opentelemetry/v1/metrics"

    def start(self, scrapes: Sequence[object] = ()) -> None:
        config = {"storage": {"tsdb": {"out_of_order_time_window": "2d"}}, "scrape_configs": scrapes}
        (self.dir / "prometheus.yml").write_text(json.dumps(config))
        self.spawn(
            tool(self.program),
            f"--config.file={self.dir}/prometheus.yml",
            f"--storage.tsdb.path={self.dir}/data",
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--web.enable-remote-write-receiver",
        )
        eventually(lambda: fetch(f"{self.url}/-/ready")[0] == 200)
        self.spawn(
            tool("vmagent"),
            f"-httpListenAddr={self._relay}",
            "-opentelemetry.usePrometheusNaming",
            f"-remoteWrite.url={self.url}/api/v1/write",
            f"-remoteWrite.tmpDataPath={self.dir}/queue",
            "-remoteWrite.forcePromProto",
            "-remoteWrite.queues=1",
            "-remoteWrite.flushInterval=100ms",
        )
        eventually(lambda: fetch(f"http://{self._relay}/health")[0] == 200)

    def flush(self) -> None:
        """What it has received is searchable at once."""


class Prometheus2(Prometheus):
    program = "prometheus"


Backend = VictoriaMetrics | Prometheus


def api(backend: Backend, path: str, **parameters: object) -> Any:
    backend.flush()
    status, text = fetch(f"{backend.url}/api/v1/{path}", urllib.parse.urlencode(parameters).encode())
    if status != 200:
        raise AssertionError(text)
    return json.loads(text)["data"]


def query(backend: Backend, expression: str, **parameters: object) -> list[Any]:
    return list(api(backend, "query", query=expression, **parameters)["result"])


def push_to(node: Node, backend: Backend, step: str) -> None:
    node.env["OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"] = backend.otlp_url
    node.env["OTEL_EXPORTER_OTLP_COMPRESSION"] = "gzip"
    node.env["OTEL_METRIC_EXPORT_INTERVAL"] = "500"
    node.env["GPULORE_OTLP_STEP"] = step


def give_backlog(node: Node, hours: int) -> None:
    """Makes `node` the demo, with its last `hours` yet to be exported."""
    helper = BINARY.parent / "examples" / "backlog_store"
    if not helper.exists():
        raise FileNotFoundError(f"{helper} is missing: run cargo build --release --bins --examples")
    subprocess.run([helper, node.dir / "data" / "demo", str(hours)], env=node.env, check=True)
    node.env["GPULORE_DEMO"] = "true"


def await_backlog(node: Node, step_seconds: int) -> None:
    eventually(lambda: node.ask("status")["export_lag_seconds"] < step_seconds + 5, within=600)


def serve_fleet(hub: Node, url: str, *flags: str) -> None:
    del hub.env["LD_LIBRARY_PATH"]
    hub.serve("--fleet-url", url, *flags, until="/healthz")


def peak_memory_mib(node: Node) -> float:
    with open(f"/proc/{node.server.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
