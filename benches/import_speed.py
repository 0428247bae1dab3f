"""Imports a generated week of 8 GPUs as CSV, and has DuckDB load the same file. Needs `pip install duckdb`."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

BINARY = os.environ.get("GPULORE", str(Path(__file__).parent.parent / "target/release/gpulore"))
GPUS = 8
INTERVAL = timedelta(seconds=1)
ROUNDS = 3
HEADER = "timestamp, index, utilization.gpu [%], memory.used [MiB], power.draw [W], temperature.gpu\n"
LOAD = """
import duckdb, sys
store = duckdb.connect(sys.argv[1])
store.execute("CREATE TABLE log AS FROM read_csv(?, timestampformat='%Y/%m/%d %H:%M:%S.%g')", [sys.argv[2]])
store.close()
"""


def write_log(path: Path, days: float) -> None:
    draw = random.Random(1).randint
    cells = [
        f"{draw(0, 100)}, {draw(9000, 70000)}, {draw(6000, 69999) / 100:.2f}, {draw(30, 85)}\n" for _ in range(9973)
    ]
    with path.open("w") as log:
        log.write(HEADER)
        for number in range(int(timedelta(days=days) / INTERVAL)):
            second = f"{datetime(2026, 1, 5) + number * INTERVAL:%Y/%m/%d %H:%M:%S}"
            log.writelines(f"{second}.{100 + gpu}, {gpu}, {cells[(number * GPUS + gpu) % 9973]}" for gpu in range(GPUS))


def measure(command: list[str]) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of CPU, and peak MiB."""
    began = time.monotonic()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, env={**os.environ, "TZ": "UTC"})
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=7)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--alone", action="store_true", help="without DuckDB, to see the memory of a longer log")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "week.csv")
        write_log(log, options.days)
        ours, theirs = [], []
        for _ in range(options.rounds):
            with tempfile.TemporaryDirectory() as store:
                ours.append(measure([BINARY, "import", str(log), "--data-dir", f"{store}/gpulore"]))
                if options.alone:
                    print(f"{log.stat().st_size / 1e6:.0f} MB in {ours[0][0]:.1f} s and {ours[0][2]:.0f} MiB")
                    return
                theirs.append(measure([sys.executable, "-c", LOAD, f"{store}/duck.db", str(log)]))
        print(f"{log.stat().st_size / 1e6:.0f} MB, the best of {options.rounds}")
    for name, (seconds, cpu, mib) in ("gpulore", min(ours)), ("DuckDB", min(theirs)):
        print(f"{name:8} {seconds:6.2f} s {cpu:6.2f} s of CPU {mib:6.0f} MiB")
    print(f"ratio    {min(ours)[0] / min(theirs)[0]:6.2f}   {min(ours)[1] / min(theirs)[1]:6.2f}")


if __name__ == "__main__":
    main()
