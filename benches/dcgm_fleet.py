"""Times each question on a day of 1,000 and of 10,000 GPUs, as dcgm-exporter shows them, in a real VictoriaMetrics.

Each host has eight GPUs. Half belong to one pod all day, two change their pod every three hours, one is held without
work on every tenth host, and one is free. Every fiftieth host has an XID.
"""

import argparse
import json
import random
import sys
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "suite"))

from harness import VictoriaMetrics, fetch

from fleet import await_merges, measure

DAY = 86_400
QUESTIONS = (
    "gpus",
    "metrics?host=node-0003&index=2",
    "summary",
    "free",
    "peak?window=23h",
    "stats?window=23h",
    "history?window=23h",
    "events?window=23h",
    "usage?window=23h&group_by=namespace",
    "jobs",
    "job?job=train-0003",
    "diagnose?window=23h",
    "status",
)


def readings(index: int, is_rare: bool, seconds: range) -> dict[str, list[int]]:
    noise = random.Random(index)
    is_busy = index < 6
    work = [noise.randint(85, 100) if is_busy else 0 for _ in seconds]
    watts = [70 + 5 * percent for percent in work]
    used = 60_000 if is_busy else 30_000 if index == 6 and is_rare else 0
    millijoules, energy = 10**10, []
    for power in watts:
        millijoules += power * seconds.step * 1000
        energy.append(millijoules)
    steady = {"FB_USED": used, "FB_FREE": 81_000 - used, "SM_CLOCK": 1980, "XID_ERRORS": 0}
    moving = {"GPU_UTIL": work, "POWER_USAGE": watts, "GPU_TEMP": [35 + percent // 3 for percent in work]}
    return moving | {"TOTAL_ENERGY_CONSUMPTION": energy} | {name: [value] * len(work) for name, value in steady.items()}


def lines(began: int, seconds: range, is_rare: bool, has_an_xid: bool) -> Iterator[str]:
    """One host's series, with `@HOST@` to fill in."""
    for index in range(8):
        fields = readings(index, is_rare, seconds)
        if has_an_xid and index == 5:
            fields["XID_ERRORS"] = [31 * (second > DAY // 2) for second in seconds]
        stay = 3 * 3600 // seconds.step if index in (4, 5) else len(seconds)
        for first in range(0, len(seconds), stay):
            labels = {"Hostname": "node-@HOST@", "gpu": str(index), "modelName": "NVIDIA H100", "job": "dcgm"}
            labels["UUID"] = f"GPU-5eed@HOST@-0000-4000-8000-{index:012}"
            if fields["FB_USED"][0]:
                name = "train-@HOST@" if index < 4 else f"job-@HOST@-{index}-{first}"
                labels |= {"exported_pod": name, "exported_namespace": f"team-{index // 2}"}
            times = [(began + second) * 1000 for second in seconds[first : first + stay]]
            for name, values in fields.items():
                series = {"metric": {"__name__": f"DCGM_FI_DEV_{name}", **labels}, "timestamps": times}
                yield json.dumps(series | {"values": values[first : first + stay]}, separators=(",", ":")) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interval", type=int, default=30, help="the seconds between scrapes")
    parser.add_argument("--gpus", type=int, nargs="*", default=[1000, 10_000], help="the fleet's sizes, smallest first")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    # The series run an hour past the day. gpulore's clock is set to the day's end for each size.
    began = int(time.time()) - 2 * DAY
    seconds = range(0, DAY + 3600, arguments.interval)
    kinds = {(rare, xid): "".join(lines(began, seconds, rare, xid)) for rare in (False, True) for xid in {False, rare}}
    with VictoriaMetrics() as backend:
        backend.start()
        loaded = 0
        for gpus in arguments.gpus:
            for host in range(loaded // 8, gpus // 8):
                body = kinds[host % 10 == 0, host % 50 == 0].replace("@HOST@", f"{host:04}")
                status, text = fetch(f"{backend.url}/api/v1/import", body.encode())
                if status != 204:
                    sys.exit(text)
            await_merges(backend)
            measure(backend, gpus, QUESTIONS, arguments.rounds, [], now=began + DAY)
            loaded = gpus


if __name__ == "__main__":
    main()
