#!/usr/bin/env python3
"""What gpulore costs the machine that it watches, beside nvitop-exporter on the same stand-in GPUs."""

import argparse
import functools
import random
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import generated
from generated import OWN, Row
from harness import Node, eventually, fetch, free_port, tool

SCRAPE_SECONDS = 15
# Two minutes, so that what a recorder does once a minute is counted in full.
SCRAPES = 8
SHORT_LIVED = 10_000
LOADERS = 64
TRAINER = """
import os, sys, threading, time
trainer = os.getpid()
def work():
    while trainer in (os.getpid(), os.getppid()):
        sum(range(20_000))
        time.sleep(0.5)
if not all(os.fork() for _ in range(int(sys.argv[1]))):
    threading.Thread(target=work).start()
work()
"""
noise = random.Random(1)


def cpu_seconds(pid: int) -> float:
    # The kernel's id for a process's CPU clock, which is finer than the ticks of /proc.
    return time.clock_gettime(~pid << 3 | 2)


def resident_mib(pid: int, field: str = "VmRSS") -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def populate(node: Node, gpus: int) -> None:
    """Gives each GPU a real process. Every other GPU has GPM, so that both ways of reading traffic are in use."""
    node.drive({"gpus": gpus, "gpu*.mem_used_mib": 60_000, "gpu*.nvlink_tx_mib_s": 9000})
    for gpu in range(gpus):
        pid = node.spawn("sleep", "3600").pid
        node.drive({f"gpu{gpu}.compute": f"{pid}:60000", f"gpu{gpu}.sm": f"{pid}:95", f"gpu{gpu}.gpm": gpu % 2})


def stir(node: Node) -> None:
    """Moves the readings as a training job does, so that they do not compress to nothing."""
    ranges = {"util": (85, 100), "mem_util": (30, 70), "power_mw": (380_000, 480_000), "temp": (66, 72)}
    ranges |= {"pcie_rx_kib_s": (0, 9_000_000), "pcie_tx_kib_s": (0, 900_000), "nvlink_rx_mib_s": (0, 90_000)}
    ranges |= {f"gpm{metric}": (20, 90) for metric in (2, 3, 5, 10)} | {
        f"gpm{metric}": (0, 9000) for metric in (20, 21, 60, 61)
    }
    node.drive({f"gpu*.{key}": noise.randint(*span) for key, span in ranges.items()})


def work_for(node: Node, seconds: float, every: float) -> None:
    ends = time.monotonic() + seconds
    while time.monotonic() < ends:
        stir(node)
        time.sleep(every)


def speed_up(node: Node, speed: int) -> None:
    """Runs gpulore's clocks fast, from a minute before a full hour."""
    node.set_clock(time.time() // 3600 * 3600 + 3540)
    node.env["SHIM_SPEED"] = str(speed)


def add_loaders(node: Node) -> None:
    """Makes GPU 0's process a trainer with loaders. Each has two threads that wake often, and so must be read anew."""
    trainer = node.spawn(sys.executable, "-c", TRAINER, str(LOADERS))
    node.drive({"gpu0.compute": f"{trainer.pid}:60000", "gpu0.sm": f"{trainer.pid}:95"})


def beside_nvitop(node: Node, has_loaders: bool = False) -> list[Row]:
    populate(node, 8)
    if has_loaders:
        add_loaders(node)
    node.serve()
    port = free_port()
    flags = ["--hostname", "bench", "--bind-address", "127.0.0.1", "--port", str(port), "--interval", "1"]
    peer = node.spawn(tool("nvitop-exporter"), *flags, env=node.env)
    peer_url = f"http://127.0.0.1:{port}/metrics"
    eventually(lambda: fetch(peer_url)[1].count("\nprocess_gpu_memory_MiB{") == 8)
    work_for(node, 3, 1)
    pids = [node.server.pid, peer.pid]
    before, began = [cpu_seconds(pid) for pid in pids], time.monotonic()
    for _ in range(SCRAPES):
        work_for(node, SCRAPE_SECONDS, 1)
        for url in (f"{node.url}/metrics", peer_url):
            fetch(url)
    seconds = time.monotonic() - began
    ours, theirs = ((cpu_seconds(pid) - then) / seconds for pid, then in zip(pids, before, strict=True))
    mib, peer_mib = (resident_mib(pid) for pid in pids)
    whose = f", with {LOADERS} loaders" if has_loaders else ""
    return [
        (
            f"CPU, times less than nvitop-exporter{whose}",
            f"{ours:.2%} of a core to {theirs:.2%}: {theirs / ours:.1f}",
            "5",
            theirs / ours >= 5,
        ),
        (f"Resident memory{whose}", f"{mib:.1f} MiB to {peer_mib:.1f} MiB", "24 MiB", mib <= 24),
    ]


def full_hour(node: Node) -> list[Row]:
    speed = 60
    populate(node, 8)
    speed_up(node, speed)
    node.serve()
    work_for(node, (3600 + 300) / speed, 1 / speed)
    mib = resident_mib(node.server.pid, "VmHWM")
    coverage = min(gpu["coverage"] for gpu in node.ask("peak", window="1h")["gpus"])
    figure = f"{mib:.1f} MiB, coverage {coverage:.1%}"
    return [("Peak memory through a full hour and its sealing", figure, "30 MiB", mib <= 30 and coverage > 0.95)]


def short_lived_processes(node: Node) -> list[Row]:
    speed, at_once = 20, 40
    populate(node, 8)
    speed_up(node, speed)
    node.serve()
    rounds, resident = SHORT_LIVED // at_once, []
    for _ in range(rounds):
        jobs = [subprocess.Popen(["sleep", "60"]) for _ in range(at_once)]
        node.drive({f"gpu{gpu}.compute": " ".join(f"{job.pid}:500" for job in jobs[gpu::8]) for gpu in range(8)})
        work_for(node, 2 / speed, 1 / speed)
        for job in jobs:
            job.kill()
            job.wait()
        resident.append(resident_mib(node.server.pid))
    early, late = resident[rounds // 5], resident[-1]
    recorded = node.ask("process-history", window="all", limit=1)["count"]
    figure = f"{early:.1f} to {late:.1f} MiB, {recorded} recorded"
    met = late - early <= 2 and late <= 30 and recorded >= SHORT_LIVED * 0.99
    return [("Memory after 2,000 and 10,000 short-lived processes", figure, "flat, 30 MiB", met)]


def sixteen_fast(node: Node) -> list[Row]:
    populate(node, 16)
    node.serve("--interval", "100ms")
    work_for(node, 30, 0.1)
    mib, status = resident_mib(node.server.pid, "VmHWM"), node.ask("status")
    missed, due = status["missed_ticks"], status["missed_ticks"] + status["ticks"]
    return [
        ("Ticks missed, 16 GPUs at 100 ms", f"{missed} of {due}", "under 1%", missed < due / 100),
        ("Peak memory, 16 GPUs at 100 ms", f"{mib:.1f} MiB", "64 MiB", mib <= 64),
    ]


def calls_by_questions(node: Node) -> list[Row]:
    populate(node, 8)
    trace = node.dir / "trace"
    node.env["STANDIN_TRACE"] = str(trace)
    node.serve("--interval", "1h")

    def calls_on_gpus() -> int:
        return sum(not line.endswith(" -1") for line in trace.read_text().splitlines())

    routes = ["/metrics", *(f"/api/v1/{short}" for short in ("gpus", "metrics?index=0", "processes", "summary"))] * 200
    before = calls_on_gpus()
    with ThreadPoolExecutor(8) as clients:
        answered = sum(status == 200 for status, _ in clients.map(lambda route: fetch(node.url + route), routes))
    calls = calls_on_gpus() - before
    return [("Calls on GPUs caused by questions", f"{calls} for {answered} answers", "none", calls == 0 < answered)]


PARTS: dict[str, Callable[[Node], list[Row]]] = {
    "cpu": beside_nvitop,
    "loaders": functools.partial(beside_nvitop, has_loaders=True),
    "hour": full_hour,
    "processes": short_lived_processes,
    "fast": sixteen_fast,
    "calls": calls_by_questions,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append", help="a part to run (default: all, about 6 minutes)")
    generated.add_baseline_flag(parser)
    options = parser.parse_args()
    builds = [OWN, options.baseline] if options.baseline else [OWN]
    tables: list[list[Row]] = [[] for _ in builds]
    for part in options.only or PARTS:
        for build, table in zip(builds, tables, strict=True):
            with build.node() as node:
                table += PARTS[part](node)
    generated.report(*tables)


if __name__ == "__main__":
    main()
