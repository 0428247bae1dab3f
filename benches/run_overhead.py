#!/usr/bin/env python3
"""What `gpulore run` adds to a command: before it starts and after it ends, beside `env` around the same command."""

import argparse
import statistics
import subprocess
import time

import generated
from generated import OWN, Row
from harness import Node

ROUNDS = 11
# It tells the time, takes GPU 0 for long enough to be listed, and tells the time again.
COMMAND = """
echo $EPOCHREALTIME
printf 'gpus=8\\ngpu0.util=90\\ngpu0.compute=%s:9000\\n' $$ >draft && mv draft script
sleep "$0"
echo $EPOCHREALTIME
"""
SITUATIONS = {
    "with a service": "1.5",
    "as the store's owner": "1.5",
    "as the owner, for a command that ends at once": "0",
    "with a driver that hangs": "1.5",
}


def delays_ms(node: Node, wrapper: list[str], seconds: str) -> tuple[float, float]:
    began = time.time()
    command = [*wrapper, "bash", "-c", COMMAND, seconds]
    done = subprocess.run(command, env=node.env, cwd=node.dir, capture_output=True, text=True, check=True)
    ended = time.time()
    if wrapper != ["env"] and "Bottleneck" not in done.stderr:
        raise AssertionError(f"there was no report: {done.stderr}")
    first, last = map(float, done.stdout.split())
    return (first - began) * 1000, (ended - last) * 1000


def measure(node: Node, situation: str, rounds: int) -> list[Row]:
    node.drive({"gpus": 8})
    if "service" in situation:
        node.serve()
    if "hangs" in situation:
        node.env["STANDIN_SCRIPT"] = str(node.dir / "hung")
        (node.dir / "hung").write_text("delay_ms.nvmlInit_v2=600000\n")
    alone = [delays_ms(node, ["env"], "0") for _ in range(rounds)]
    wrapped = [delays_ms(node, [str(node.binary), "run"], SITUATIONS[situation]) for _ in range(rounds)]
    rows: list[Row] = []
    for side, (when, target) in enumerate([("before it starts", 50), ("after it ends", 300)]):
        peer = statistics.median(delays[side] for delays in alone)
        added = [delays[side] - peer for delays in wrapped]
        figure = f"{statistics.median(added):.0f} ms, at most {max(added):.0f}"
        rows.append((f"Added {when}, {situation}", figure, f"{target} ms", statistics.median(added) <= target))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="of which the median is judged")
    rounds = parser.parse_args().rounds
    rows: list[Row] = []
    for situation in SITUATIONS:
        with OWN.node() as node:
            rows += measure(node, situation, rounds)
    generated.report(rows)


if __name__ == "__main__":
    main()
