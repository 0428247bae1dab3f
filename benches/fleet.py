"""Times each question on a day of 100 and of 1,000 simulated GPUs in a real VictoriaMetrics.

One demo node exports its day. Its series are then copied under other hosts and UUIDs.
"""

import argparse
import json
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "suite"))

from backends import await_backlog, give_backlog, peak_memory_mib, push_to, serve_fleet
from harness import Node, VictoriaMetrics, fetch

# The copies run this far into the future, so that the fleet stays current while it is measured.
AHEAD_MS = 3_600_000
# What the questions below read of a whole day. The other series are copied only from shortly before the present.
READ_FOR_A_DAY = (
    "hw_gpu_memory_",
    "hw_energy_",
    "hw_power_",
    "hw_temperature_",
    "hw_gpu_utilization_",
    "gpulore_gpu_memory_usage_max_",
    "gpulore_gpu_power_max_",
    "gpulore_gpu_temperature_max_",
    "gpulore_gpu_utilization_max_",
    "gpulore_gpu_processes",
    "gpulore_gpu_seen_",
    "gpulore_gpu_up",
    "gpulore_allocation_",
    "gpulore_event_",
    "gpulore_finding",
    "gpulore_process_",
    "gpulore_step_",
)
QUESTIONS = (
    "gpus",
    "metrics?host=node-003&index=2",
    "processes",
    "summary",
    "peak?window=22h",
    "process-history?window=22h",
    "stats?window=22h",
    "history?window=22h",
    "events?window=22h",
    "usage?window=22h&group_by=user",
    "jobs",
    "free",
    "diagnose?window=22h",
    "status",
)
FORM = {"Content-Type": "application/x-www-form-urlencoded"}


def one_nodes_day(step: int) -> list[Any]:
    with VictoriaMetrics() as backend, Node() as node:
        backend.start()
        give_backlog(node, 24)
        push_to(node, backend, f"{step}s")
        node.serve()
        await_backlog(node, step)
        node.stop()
        time.sleep(2)
        backend.flush()
        exported = fetch(f"{backend.url}/api/v1/export?" + urlencode({"match[]": '{host_name!=""}'}))[1]
        all_series = [json.loads(line) for line in exported.splitlines()]
        points = sum(len(series["values"]) for series in all_series)
        end = max(series["timestamps"][-1] for series in all_series)
        active = sum(series["timestamps"][-1] == end for series in all_series)
        size = sum(path.stat().st_size for path in (backend.dir / "data").rglob("*") if path.is_file())
        print(f"one node's day: {active} active series of {len(all_series)}, {points:,} points, {size:,} bytes on disk")
        return all_series


def template(series: Any) -> tuple[int, str]:
    """The series' GPU index, and its line with `@HOST@` to fill in."""
    labels, points = dict(series["metric"]), list(zip(series["timestamps"], series["values"], strict=True))
    if not labels["__name__"].startswith(READ_FOR_A_DAY):
        points = [point for point in points if point[0] > time.time() * 1000 - AHEAD_MS - 600_000]
    is_a_time = labels["__name__"].endswith("_milliseconds")
    if "process_first_seen" in labels:
        labels["process_first_seen"] = str(int(labels["process_first_seen"]) + AHEAD_MS)
    if "hw_id" in labels:
        labels["hw_id"] = labels["hw_id"][:4] + "@HOST@" + labels["hw_id"][7:]
    line = {
        "metric": {**labels, "host_name": "node-@HOST@", "service_instance_id": "node-@HOST@"},
        "timestamps": [at + AHEAD_MS for at, _ in points],
        "values": [value + AHEAD_MS * is_a_time for _, value in points],
    }
    return int(labels.get("gpu_index", 0)), json.dumps(line, separators=(",", ":")) + "\n" if points else ""


def load(backend: VictoriaMetrics, templates: list[tuple[int, str]], gpus: range) -> None:
    for host in range(gpus[0] // 8, gpus[-1] // 8 + 1):
        lines = "".join(line for index, line in templates if host * 8 + index in gpus)
        status, text = fetch(f"{backend.url}/api/v1/import", lines.replace("@HOST@", f"{host:03}").encode())
        if status != 204:
            sys.exit(text)
    await_merges(backend)


def await_merges(backend: VictoriaMetrics) -> None:
    time.sleep(2)
    backend.flush()
    while 'vm_active_merges{type="storage/small"} 0' not in fetch(f"{backend.url}/metrics")[1]:
        time.sleep(1)


def recorder(backend: VictoriaMetrics, requests: list[tuple[str, bytes | None]]) -> ThreadingHTTPServer:
    """A proxy that notes each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            self.forward(self.rfile.read(int(self.headers["Content-Length"])))

        def do_GET(self) -> None:
            self.forward(None)

        def forward(self, body: bytes | None) -> None:
            requests.append((self.path, body))
            status, text = fetch(backend.url + self.path, body, FORM)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, format: str, *args: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def timed_ms(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1000


def replay(backend: VictoriaMetrics, requests: list[tuple[str, bytes | None]]) -> None:
    """Over one connection, as gpulore sends them."""
    with closing(HTTPConnection("127.0.0.1", backend.port)) as connection:
        for path, body in requests:
            connection.request("POST" if body else "GET", path, body, FORM)
            connection.getresponse().read()


def bytes_for_an_agent(node: Node, question: str) -> int:
    name, _, query = question.partition("?")
    tool = node.ask("openapi.json")["paths"][f"/api/v1/{name}"]["get"]["operationId"]
    call = {"name": tool, "arguments": dict(parse_qsl(query))}
    message = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    return len(json.loads(fetch(f"{node.url}/mcp", message.encode(), headers)[1])["result"]["content"][0]["text"])


def measure(
    backend: VictoriaMetrics,
    gpus: int,
    questions: Sequence[str],
    rounds: int,
    flags: list[str],
    now: float | None = None,
) -> None:
    requests: list[tuple[str, bytes | None]] = []
    proxy = recorder(backend, requests)
    with Node() as hub, Node() as watched:
        for node, url in ((hub, backend.url), (watched, f"http://127.0.0.1:{proxy.server_port}")):
            if now:
                node.set_clock(now)
            serve_fleet(node, url, *flags)
        if (ok := hub.ask("summary")["ok_count"]) != gpus:
            sys.exit(f"only {ok} of {gpus} GPUs are current")
        print(f"\n{gpus} GPUs\n")
        print("| Question | Requests | Backend, ms | Through gpulore, ms | Ratio | For an agent, KB | Peak, MiB |")
        print("|---|--:|--:|--:|--:|--:|--:|")

        def ask(question: str) -> None:
            status, text = fetch(f"{hub.url}/api/v1/{question}")
            if status != 200:
                sys.exit(text)

        for question in questions:
            requests.clear()
            size = bytes_for_an_agent(watched, question)
            work = (partial(replay, backend, requests), partial(ask, question))
            times = [[timed_ms(one) for one in work] for _ in range(rounds)]
            alone, through = (statistics.median(column) for column in zip(*times, strict=True))
            figures = (
                f"{alone:.0f} | {through:.0f} | {through / alone:.2f} | {size / 1000:.1f} | {peak_memory_mib(hub):.0f}"
            )
            print(f"| `{question}` | {len(requests)} | {figures} |", flush=True)
    proxy.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=int, default=60, help="the export step in seconds")
    parser.add_argument("--gpus", type=int, nargs="*", default=[100, 1000], help="the fleet's sizes, smallest first")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    templates = [template(series) for series in one_nodes_day(arguments.step)]
    with VictoriaMetrics() as backend:
        backend.start()
        loaded = 0
        for gpus in arguments.gpus:
            load(backend, templates, range(loaded, gpus))
            measure(backend, gpus, QUESTIONS, arguments.rounds, ["--otlp-step", f"{arguments.step}s"])
            loaded = gpus


if __name__ == "__main__":
    main()
