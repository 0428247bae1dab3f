"""Times questions about generated history: a week beside a real VictoriaMetrics, and months with and without crowds."""

import argparse
import contextlib
import http.client
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import generated
from generated import GPUS, MIB, MONTH_HOURS, OWN, WEEK_HOURS, Build, Row, allocated_bytes, end_hour
from harness import Node, Sandbox, VictoriaMetrics, eventually, fetch

ROUNDS = 5
REPEATS = 5
POWER = "power_draw_watts"
STEP = 1800
# Both ends of every window cut an hour and a minute, as those of `window=7d` do, and fall between two samples.
BEFORE_THE_END = 1234.5
QUESTIONS: dict[str, tuple[str, dict[str, object]]] = {
    "peak": ("peak", {}),
    "p95": ("stats", {"metrics": POWER}),
    "series in 30-minute steps": ("history", {"metrics": POWER, "step": f"{STEP}s"}),
    "series of 336 points": ("history", {"metrics": POWER, "points": 7 * 86400 // STEP}),
    "`usage`": ("usage", {"group_by": "user"}),
    "`diagnose`": ("diagnose", {}),
    "`process-history`": ("process-history", {}),
    "`events` of process starts": ("events", {"kinds": "process_started"}),
    "`jobs`": ("jobs", {}),
}
# How many times faster than VictoriaMetrics each must be.
TIMES_FASTER = {"peak": 50, "p95": 300, "series in 30-minute steps": 30}
ABOUT_PROCESSES = ["`usage`", "`diagnose`", "`process-history`", "`events` of process starts", "`jobs`"]

# Asks about the window that ends at a given time.
Request = Callable[[float], bytes]


def end() -> float:
    return end_hour() * 3600 - BEFORE_THE_END


def request(server: Sandbox, route: str, arguments: Callable[[float], Mapping[str, object]]) -> Request:
    connection = http.client.HTTPConnection("127.0.0.1", server.port)

    def send(window_end: float) -> bytes:
        path = f"/api/v1/{route}?{urlencode(arguments(window_end))}"
        try:
            connection.request("GET", path)
            reply = connection.getresponse()
        except ConnectionError:
            # The server has closed it for being idle.
            connection.close()
            connection.request("GET", path)
            reply = connection.getresponse()
        body = reply.read()
        if reply.status != 200:
            raise AssertionError(f"{path}: {body!r}")
        return body

    return send


def question(node: Node, name: str, days: int) -> Request:
    route, arguments = QUESTIONS[name]
    return request(node, route, lambda at: {**arguments, "start": at - days * 86400, "end": at})


def peers_questions(peer: VictoriaMetrics) -> dict[str, Request]:
    def instant(query: str) -> Request:
        return request(peer, "query", lambda at: {"query": query, "time": at})

    def steps(at: float) -> dict[str, object]:
        last = at // STEP * STEP - 0.5
        query = f"max_over_time({POWER}[{STEP}s])"
        return {"query": query, "start": last - 7 * 86400 + STEP, "end": last, "step": STEP, "nocache": 1}

    return {
        "peak": instant("max_over_time(gpu_utilization_percent[7d])"),
        "p95": instant(f"quantile_over_time(0.95, {POWER}[7d])"),
        "series in 30-minute steps": request(peer, "query_range", steps),
        "memory": instant("max_over_time(memory_used_mib[7d])"),
    }


def load_peer(path: Path) -> None:
    """Leaves VictoriaMetrics's data folder, fully merged, in `path`."""
    with VictoriaMetrics() as peer:
        peer.start()
        command = [str(OWN.generator), "print", str(end_hour() - WEEK_HOURS), str(WEEK_HOURS)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as lines:
            connection = http.client.HTTPConnection("127.0.0.1", peer.port)
            connection.request("POST", "/api/v1/import", lines.stdout)
            if (reply := connection.getresponse()).status != 204:
                raise AssertionError(reply.read())
        peer.flush()
        time.sleep(6)
        fetch(f"{peer.url}/internal/force_merge")
        time.sleep(1)
        eventually(lambda: "vm_active_force_merges 0" in fetch(f"{peer.url}/metrics")[1], within=300)
        peer.process.terminate()
        peer.process.wait()
        shutil.copytree(peer.dir / "data", path, dirs_exist_ok=True)


def check_agreement(node: Node, peers: Mapping[str, Request]) -> None:
    def ours(name: str) -> Any:
        return json.loads(question(node, name, 7)(end()))

    def theirs(name: str) -> list[Any]:
        return sorted(json.loads(peers[name](end()))["data"]["result"], key=lambda series: series["metric"]["gpu"])

    def values(name: str) -> list[float]:
        return [float(series["value"][1]) for series in theirs(name)]

    peaks = ours("peak")["gpus"]
    assert len(peaks) == GPUS and [gpu["peak_percent"] for gpu in peaks] == values("peak")
    assert [gpu["peak_memory_used_mib"] for gpu in peaks] == values("memory")
    for gpu, exact in zip(ours("p95")["gpus"], values("p95"), strict=True):
        assert abs(gpu["metrics"][POWER]["p95"] / exact - 1) < 0.01, (gpu, exact)
    # The window cuts gpulore's first and last step, which the peer has no way to do.
    name = "series in 30-minute steps"
    for series, other in zip(ours(name)["series"], theirs(name), strict=True):
        maxima = [round(float(value), 3) for _, value in other["values"]]
        assert len(maxima) == 336 and series["max"][1:-1] == maxima[1:], series["uuid"]


def median_ms(requests: Mapping[Any, Request]) -> dict[Any, float]:
    """Takes them in turn, round after round, so that a noisy moment hits all alike.

    Each window ends a second before the last, so no cache of answers could help.
    """
    taken: dict[Any, list[float]] = {name: [] for name in requests}
    for first in range(0, ROUNDS * (REPEATS + 1), REPEATS + 1):
        for name, send in requests.items():
            send(end() - first)
            for earlier in range(first + 1, first + 1 + REPEATS):
                began = time.perf_counter()
                send(end() - earlier)
                taken[name].append((time.perf_counter() - began) * 1000)
    return {name: statistics.median(times) for name, times in taken.items()}


def serve(running: contextlib.ExitStack, build: Build, hours: int, kind: str) -> Node:
    node = running.enter_context(build.node(build.store(hours, kind)))
    # The oldest hours would expire between one run and the next.
    node.serve("--retention", "32d")
    return node


def week(builds: list[Build], running: contextlib.ExitStack) -> list[list[Row]]:
    peers_store = generated.cached("peer", load_peer)
    nodes = {build: serve(running, build, WEEK_HOURS, "core") for build in builds}
    peer = running.enter_context(VictoriaMetrics())
    shutil.copytree(peers_store, peer.dir / "data")
    peer.start()
    peers = peers_questions(peer)
    for node in nodes.values():
        check_agreement(node, peers)
    requests = {(build.name, name): question(nodes[build], name, 7) for name in TIMES_FASTER for build in builds}
    ms = median_ms(requests | {("peer", name): peers[name] for name in TIMES_FASTER})

    def faster(build: Build, name: str, target: int) -> Row:
        mine = ms[build.name, name]
        other = ms["peer", name]
        figure = f"{mine:.2f} ms to {other:.0f} ms: {other / mine:.0f}"
        return f"Week: 7-day {name}, times faster than VictoriaMetrics", figure, str(target), other / mine >= target

    def size(build: Build) -> Row:
        samples = WEEK_HOURS * 3600 * GPUS * 4
        mine = allocated_bytes(build.store(WEEK_HOURS, "core")) / samples
        other = allocated_bytes(peers_store) / samples
        figure = f"{mine:.3f} a sample to {other:.3f}: {mine / other:.2f}"
        return "Week: bytes on disk, over VictoriaMetrics's", figure, "1.0", mine <= other

    return [[*(faster(build, *target) for target in TIMES_FASTER.items()), size(build)] for build in builds]


def crowds(builds: list[Build], running: contextlib.ExitStack) -> list[list[Row]]:
    nodes = {
        (build, kind): serve(running, build, MONTH_HOURS, kind) for build in builds for kind in ("eight", "crowds")
    }
    for (_, kind), node in nodes.items():
        count = json.loads(question(node, "`process-history`", 29)(end()))["count"]
        # Three a minute on each GPU, one more that the window's start cuts, and the long one.
        assert count == GPUS * (29 * 1440 * 3 + 2 if kind == "crowds" else 1), f"{count} processes in {kind}"
    ms = median_ms({(*key, name): question(node, name, 29) for name in ABOUT_PROCESSES for key, node in nodes.items()})

    def slower(build: Build, name: str) -> Row:
        many = ms[build, "crowds", name]
        few = ms[build, "eight", name]
        figure = f"{many:.1f} ms to {few:.1f} ms: {many / few:.1f}"
        return f"29 days with a million processes, over eight: {name}", figure, "3", many / few <= 3

    return [[slower(build, name) for name in ABOUT_PROCESSES] for build in builds]


def jobs(builds: list[Build], running: contextlib.ExitStack) -> list[list[Row]]:
    def rows(build: Build) -> list[Row]:
        week = serve(running, build, WEEK_HOURS, "eight")
        crowds = serve(running, build, MONTH_HOURS, "crowds")
        report = week.ask("job", job="slurm:0")
        assert (len(report["gpus"]), report["duration_seconds"]) == (GPUS, WEEK_HOURS * 3600), report

        def span(days: int, **more: object) -> Callable[[float], Mapping[str, object]]:
            return lambda at: {"start": at - days * 86400, "end": at, **more}

        ms = median_ms(
            {
                "report": request(week, "job", lambda _: {"job": "slurm:0"}),
                "stats": request(week, "stats", span(7)),
                "by day": request(crowds, "usage", span(29, group_by="user", then_by="day")),
                "plain": request(crowds, "usage", span(29)),
            }
        )

        def ratio(what: str, name: str, peer: str, target: int) -> Row:
            figure = f"{ms[name]:.1f} ms to {ms[peer]:.1f} ms: {ms[name] / ms[peer]:.1f}"
            return what, figure, str(target), ms[name] / ms[peer] <= target

        return [
            ratio("The report of a week-long job on 8 GPUs, over a 7-day `stats`", "report", "stats", 2),
            ratio("29 days with a million processes: `usage` by user and day, over a plain one", "by day", "plain", 3),
        ]

    return [rows(build) for build in builds]


def month(builds: list[Build], running: contextlib.ExitStack) -> list[list[Row]]:
    nodes = {build: serve(running, build, MONTH_HOURS, "catalogue") for build in builds}
    about_series = [name for name in QUESTIONS if name not in ABOUT_PROCESSES]
    asked = [(name, 7) for name in QUESTIONS] + [(name, 30) for name in about_series]
    ms = median_ms({(build, *what): question(nodes[build], *what) for what in asked for build in builds})

    def longer(build: Build, name: str) -> Row:
        ratio = ms[build, name, 30] / ms[build, name, 7]
        return f"Month: 30-day {name}, over 7-day", f"{ms[build, name, 30]:.1f} ms: {ratio:.1f}", "3", ratio <= 3

    def rows(build: Build) -> list[Row]:
        resident = generated.peak_resident_mib(nodes[build].server.pid)
        return [
            *((f"Month: 7-day {name}", f"{ms[build, name, 7]:.1f} ms", "", None) for name in QUESTIONS),
            *(longer(build, name) for name in about_series),
            ("Month: peak resident memory over all these", f"{resident:.0f} MiB", "64 MiB", resident <= 64),
        ]

    return [rows(build) for build in builds]


def disk_of(build: Build) -> list[Row]:
    store = build.store(MONTH_HOURS, "catalogue")
    with build.node(store) as node:
        day = build.record(node.dir / "data", end_hour(), 24, "catalogue", flush_seconds=5)
        full = allocated_bytes(node.dir / "data")
    with build.node(store) as node:
        node.serve("--retention", "1s")
        eventually(lambda: node.ask("peak", start=end(), end=end() + 1)["resolution_seconds"] == 3600, within=120)
        # The last hour of the last GPU has expired, so all have.
        subprocess.run([build.binary, "backup", node.dir / "summaries"], env=node.env, stdout=sys.stderr, check=True)
        summaries = (node.dir / "summaries").stat().st_blocks * 512
    projected = full + summaries * (400 - 30) / 30
    return [
        ("Month: written in a day", f"{day['written_bytes'] / 1e9:.2f} GB", "1 GB", day["written_bytes"] <= 1e9),
        ("Month: the store's peak memory in that day", f"{day['peak_resident_kib'] / 1024:.0f} MiB", "", None),
        ("Month: allocated", f"{full / MIB:.0f} MiB, of which summaries {summaries / MIB:.0f} MiB", "", None),
        ("Month: with 400 days of such summaries", f"{projected / MIB:.0f} MiB", "2048 MiB", projected <= 2048 * MIB),
    ]


def disk(builds: list[Build], _: contextlib.ExitStack) -> list[list[Row]]:
    return [disk_of(build) for build in builds]


PARTS = {part.__name__: part for part in (week, crowds, jobs, month, disk)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="a part to run (default: all)")
    generated.add_baseline_flag(parser)
    options = parser.parse_args()
    builds = [OWN, options.baseline] if options.baseline else [OWN]
    tables: list[list[Row]] = [[] for _ in builds]
    for part in options.only or PARTS:
        with contextlib.ExitStack() as running:
            for table, rows in zip(tables, PARTS[part](builds, running), strict=True):
                table += rows
    generated.report(*tables)


if __name__ == "__main__":
    main()
