#!/usr/bin/env python3
"""`gpulore top` beside nvitop, on the same eight stand-in GPUs, each in a pseudo-terminal of 200 by 50."""

import argparse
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
from footprint import cpu_seconds, populate, resident_mib, work_for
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
        self.bytes = 0
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self) -> None:
        try:
            while output := os.read(self._master, 65536):
                self.bytes += len(output)
        except OSError:
            pass  # The program has ended.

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


def compare(node: Node, seconds: float, interval: str, with_serve: bool) -> list[Row]:
    populate(node, 8)
    if with_serve:
        node.serve()
    case = "with `serve`, both counted" if with_serve else "recording by itself"
    nvitop = (tool("nvitop"), "--interval", interval)
    starts = [(first_screen(node, node.binary, "top"), first_screen(node, *nvitop)) for _ in range(STARTS)]
    soon, late = (statistics.median(own) for own in zip(*starts, strict=True))
    with Viewer(node, node.binary, "top") as own, Viewer(node, *nvitop) as peer:
        work_for(node, 5, 1)
        sides = [[own.process.pid, *([node.server.pid] if with_serve else [])], [peer.process.pid]]
        before, began = [sum(map(cpu_seconds, pids)) for pids in sides], time.monotonic()
        own.bytes = peer.bytes = 0
        work_for(node, seconds, 1)
        took = time.monotonic() - began
        ours, theirs = ((sum(map(cpu_seconds, pids)) - then) / took for pids, then in zip(sides, before, strict=True))
        mib, peer_mib = (sum(map(resident_mib, pids)) for pids in sides)
        share = f"{ours:.2%} of a core to {theirs:.2%}: {ours / theirs:.2f}"
        return [
            (f"CPU as a share of nvitop's, {case}", share, "under 0.25", ours < theirs / 4),
            (f"First screen, {case}", f"{soon * 1000:.0f} ms to {late * 1000:.0f} ms", "sooner", soon < late),
            (f"Resident memory, {case}", f"{mib:.0f} MiB to {peer_mib:.0f} MiB", "", None),
            (f"Output, {case}", f"{own.bytes / took:.0f} to {peer.bytes / took:.0f} bytes a second", "", None),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="how long CPU is measured, twice (default: 60)")
    parser.add_argument("--interval", default="1", help="nvitop's, in seconds (default: 1, as gpulore's; its own is 2)")
    options = parser.parse_args()
    rows = []
    for with_serve in (False, True):
        with OWN.node() as node:
            rows += compare(node, options.seconds, options.interval, with_serve)
    generated.report(rows)


if __name__ == "__main__":
    main()
