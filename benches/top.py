#!/usr/bin/env python3
"""`gpulore top` beside nvitop, on the same eight stand-in GPUs, each in a pseudo-terminal of 200 by 50."""

import argparse
import contextlib
import fcntl
import os
import statistics
import subprocess
import termios
import threading
import time
from pathlib import Path
from typing import Self

import generated
from footprint import cpu_seconds, populate, work_for
from generated import OWN, Row
from harness import Node, tool

STARTS = 5
# Both show it in their list of processes, which is the last part of a first screen.
PROGRAM = b"sleep"


class Viewer:
    """A program in a terminal of its own, whose output is read as it comes."""

    def __init__(self, node: Node, *command: str | Path) -> None:
        self._master, slave = os.openpty()
        termios.tcsetwinsize(slave, (50, 200))
        began = time.monotonic()
        self.process = subprocess.Popen(
            command,
            env=node.env | {"TERM": "xterm-256color", "LANG": "C.UTF-8"},
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(slave)
        first = b""
        while PROGRAM not in first:
            first += os.read(self._master, 65536)
        self.first_screen_seconds = time.monotonic() - began
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self) -> None:
        # Reading fails once the program has ended.
        with contextlib.suppress(OSError):
            while os.read(self._master, 65536):
                pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.wait()
        self._reader.join()
        os.close(self._master)


def first_screen(node: Node, *command: str | Path) -> float:
    with Viewer(node, *command) as viewer:
        return viewer.first_screen_seconds


def shares_of_a_core(node: Node, seconds: float, pids: list[int]) -> list[float]:
    work_for(node, 5, 1)
    before, began = [cpu_seconds(pid) for pid in pids], time.monotonic()
    work_for(node, seconds, 1)
    took = time.monotonic() - began
    return [(cpu_seconds(pid) - then) / took for pid, then in zip(pids, before, strict=True)]


def compare(node: Node, seconds: float, with_serve: bool) -> list[Row]:
    """A `serve` records anyway, so only what it uses beyond that is counted against `top`."""
    populate(node, 8)
    servers = []
    if with_serve:
        node.serve()
        servers.append(node.server.pid)
    recording = sum(shares_of_a_core(node, seconds, servers)) if with_serve else 0
    nvitop = tool("nvitop")
    starts = [(first_screen(node, node.binary, "top"), first_screen(node, nvitop)) for _ in range(STARTS)]
    soon, late = (statistics.median(own) for own in zip(*starts, strict=True))
    with (
        Viewer(node, nvitop) as usual,
        Viewer(node, nvitop, "--interval", "1") as quick,
        Viewer(node, node.binary, "top") as own,
    ):
        pids = [usual.process.pid, quick.process.pid, own.process.pid, *servers]
        theirs, theirs_quick, *parts = shares_of_a_core(node, seconds, pids)
    ours = sum(parts) - recording
    case = "beside `serve`" if with_serve else "recording by itself"

    def cpu(interval: str, peer: float) -> Row:
        figure = f"{ours:.2%} of a core to {peer:.2%}: {ours / peer:.2f}"
        return f"CPU {case}, to nvitop's at {interval}", figure, "under 0.25", ours < peer / 4

    start = (f"First screen {case}", f"{soon * 1000:.0f} ms to {late * 1000:.0f} ms", "sooner", soon < late)
    return [cpu("its usual 2 s", theirs), cpu("the same 1 s", theirs_quick), start]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long CPU is measured, three times (default: 60)")
    options = parser.parse_args()
    rows = []
    for with_serve in (True, False):
        with OWN.node() as node:
            rows += compare(node, options.seconds, with_serve)
    generated.report(rows)


if __name__ == "__main__":
    main()
