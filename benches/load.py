"""Holds 100 connections of mixed questions for a minute, over a month of history, while 8 GPUs are recorded.

Other callers stall, idle or read nothing all the while. A scraper, a probe and an operator must not notice any of them.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import random
import resource
import socket
import statistics
import subprocess
import time
from dataclasses import dataclass, field

import generated
from generated import GPUS, MIB, MONTH_HOURS, OWN, Build, Row
from harness import Node, fetch

CONNECTIONS = 100
WINDOWS = ["5m", "1h", "24h", "7d", "30d"]
LIVE = ["gpus", "summary", "processes", "metrics?index=3", "status", "metrics?index=3&at=2d+ago", "gpus?at=9d+ago"]
HISTORICAL = [
    "peak?",
    "stats?",
    "history?metrics=gpu_utilization_percent,power_draw_watts&points=300&",
    "process-history?",
    "events?",
    "usage?group_by=user&",
    "usage?group_by=process&",
    "diagnose?",
]
POST = "POST /api/v1/peak HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n"
LARGE_ANSWER = "history?metrics=gpu_utilization_percent,power_draw_watts,memory_used_mib&points=2000&window=24h"
# How many connections send each of these, and then neither send nor read.
STALLED = {
    b"": 1500,
    POST.format(99).encode() + b"{": 300,
    POST.format(MIB).encode() + b" " * (MIB - 1): 30,
    b"GET /api/v1/gpus HTTP/1.1\r\nCookie: " + b"x" * 60_000: 200,
    f"GET /api/v1/{LARGE_ANSWER} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode() * 8: 30,
}
# Just after the server has given up on them, they come again.
STALL_SECONDS = 11
UNREAD_EXPORTS = 6


@dataclass
class Tally:
    outcomes: collections.Counter[str] = field(default_factory=collections.Counter)
    waits: list[float] = field(default_factory=list)
    # The same, for the questions about a window alone.
    historical_waits: list[float] = field(default_factory=list)


async def keep_asking(port: int, seed: int, until: float, tally: Tally) -> None:
    pick = random.Random(seed)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    while (began := time.monotonic()) < until:
        question = pick.choice(LIVE + HISTORICAL)
        question += f"window={pick.choice(WINDOWS)}" if question in HISTORICAL else ""
        writer.write(f"GET /api/v1/{question} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        try:
            status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()
            headers = dict(line.split(": ", 1) for line in lines if line)
            body = json.loads(await reader.readexactly(int(headers["content-length"])))
        except (OSError, EOFError, ValueError, KeyError) as error:
            tally.outcomes[f"{question}: {error!r}"] += 1
            break
        if " 200 " in status and "complete" in body:
            tally.outcomes["answer"] += 1
            tally.waits.append(time.monotonic() - began)
            if "window=" in question:
                tally.historical_waits.append(tally.waits[-1])
        else:
            tally.outcomes["429" if " 429 " in status and "retry-after" in headers else f"{question}: {body}"] += 1
    writer.close()


def keep_stalling(port: int, until: float) -> None:
    while time.monotonic() < until:
        with contextlib.ExitStack() as connections:
            for request, count in STALLED.items():
                for _ in range(count):
                    connection = connections.enter_context(socket.socket())
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                    # Another peer than the busy callers, as it would be on a network.
                    connection.bind(("127.0.0.2", 0))
                    connection.settimeout(2)
                    with contextlib.suppress(OSError):
                        connection.connect(("127.0.0.1", port))
                        connection.sendall(request)
            time.sleep(min(STALL_SECONDS, max(0, until - time.monotonic())))


def keep_watching(node: Node, until: float, tally: Tally) -> None:
    """Scrapes, probes and gives a command, once a second."""
    while time.monotonic() < until:
        for what in ["/metrics", "/healthz", "/readyz", "/api/v1/health", "resume"]:
            began = time.monotonic()
            if what.startswith("/"):
                status, text = fetch(node.url + what)
                is_answered = status == 200 or '"healthy"' in text
            else:
                is_answered = subprocess.run([node.binary, what], env=node.env, capture_output=True).returncode == 0
            tally.outcomes["answer" if is_answered else what] += 1
            tally.waits.append(time.monotonic() - began)
        time.sleep(1)


async def flood_without_reading(agent: asyncio.subprocess.Process) -> None:
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "load", "version": "1"}}
    calls = [{"id": number, "method": "tools/call", "params": {"name": "list_gpus"}} for number in range(1, 40_000)]
    assert agent.stdin
    for message in [{"id": 0, "method": "initialize", "params": hello}, *calls]:
        agent.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        await agent.stdin.drain()


async def apply_load(node: Node, seconds: int, busy: Tally, watched: Tally) -> float:
    """Returns the peak memory of the `gpulore mcp` whose answers nobody reads."""
    until = time.monotonic() + seconds
    commands = [["mcp"]] + [["export", "--window", "all"]] * UNREAD_EXPORTS
    unread = [
        await asyncio.create_subprocess_exec(
            node.binary, *command, env=node.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        for command in commands
    ]
    flood = asyncio.create_task(flood_without_reading(unread[0]))
    try:
        await asyncio.gather(
            *(keep_asking(node.port, seed, until, busy) for seed in range(CONNECTIONS)),
            asyncio.to_thread(keep_stalling, node.port, until),
            asyncio.to_thread(keep_watching, node, until, watched),
        )
        return generated.peak_resident_mib(unread[0].pid)
    finally:
        flood.cancel()
        for process in unread:
            # An export that waited too long for its turn has ended.
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()


def waited(waits: list[float]) -> str:
    return f"median {statistics.median(waits) * 1000:.0f} ms, longest {max(waits):.2f} s"


def measure(build: Build, hours: int, seconds: int) -> list[Row]:
    busy, watched = Tally(), Tally()
    with build.node(build.store(hours, "catalogue")) as node:
        node.serve("--retention", "32d")
        start = int(time.time()) + 1
        agent_resident = asyncio.run(apply_load(node, seconds, busy, watched))
        time.sleep(2)
        resident = generated.peak_resident_mib(node.server.pid)
        stored = node.ask("stats", metrics="gpu_utilization_percent", start=start, end=start + seconds)["gpus"]

    ticks = GPUS * seconds
    missed = ticks - sum(gpu["metrics"]["gpu_utilization_percent"]["samples"] for gpu in stored)
    answers, refusals = busy.outcomes.pop("answer", 0), busy.outcomes.pop("429", 0)
    replies = f"{answers:,} answers, {refusals:,} 429s, {dict(busy.outcomes) or 'nothing else'}"
    served = f"{watched.outcomes.pop('answer', 0)} answered, {dict(watched.outcomes) or 'none failed'}"
    is_quick = statistics.median(busy.waits) <= 0.1
    return [
        ("Replies", replies, "only answers and 429s", not busy.outcomes),
        ("Time to an answer, in the queue included", waited(busy.waits), "median 100 ms", is_quick),
        ("The same, of questions about a window", waited(busy.historical_waits), "", None),
        ("Scrapes, probes and commands", served, "all answered", not watched.outcomes),
        ("Time to those", waited(watched.waits), "under 2 s", max(watched.waits) < 2),
        ("Ticks missed", f"{missed} of {ticks}", "none", missed <= 0),
        ("Peak resident memory", f"{resident:.0f} MiB", "128 MiB", resident < 128),
        ("The same of an unread `gpulore mcp`", f"{agent_resident:.0f} MiB", "128 MiB", agent_resident < 128),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--hours", type=int, default=MONTH_HOURS, help="of history")
    generated.add_baseline_flag(parser)
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    builds = [OWN, options.baseline] if options.baseline else [OWN]
    generated.report(*[measure(build, options.hours, options.seconds) for build in builds])


if __name__ == "__main__":
    main()
