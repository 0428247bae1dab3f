#!/usr/bin/env python3
"""Checks gpulore against nvidia-smi and known PyTorch loads on a real GPU. Exits 1 on a difference.

It needs the binary, PyTorch and nvidia-smi, takes about three minutes, and wants the GPU to itself.
"""

import argparse
import json
import math
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

MIB = 1 << 20
HELD_MIB = 2048
MOST_THROUGHPUT_LOST = 0.005

# gpulore's metric, nvidia-smi's column, and how far outside nvidia-smi's range of values it may lie.
COMPARABLE: list[tuple[str, str, float]] = [
    ("gpu_utilization_percent", "utilization.gpu", 5),
    ("memory_utilization_percent", "utilization.memory", 5),
    ("memory_used_mib", "memory.used", 2),
    ("memory_reserved_mib", "memory.reserved", 2),
    ("memory_total_mib", "memory.total", 1),
    ("temperature_celsius", "temperature.gpu", 3),
    ("memory_temperature_celsius", "temperature.memory", 3),
    ("power_draw_watts", "power.draw", 25),
    ("power_limit_watts", "enforced.power.limit", 1),
    ("sm_clock_mhz", "clocks.sm", 120),
    ("power_instant_watts", "power.draw.instant", 50),
    ("recovery_action", "gpu_recovery_action", 0),
    ("memory_clock_mhz", "clocks.mem", 1),
    ("sm_clock_max_mhz", "clocks.max.sm", 0),
    ("fan_speed_percent", "fan.speed", 5),
    ("encoder_utilization_percent", "utilization.encoder", 2),
    ("decoder_utilization_percent", "utilization.decoder", 2),
    ("performance_state", "pstate", 0),
    ("throttle_reasons_mask", "clocks_throttle_reasons.active", 0),
    ("throttle_power_cap_seconds", "clocks_event_reasons_counters.sw_power_cap", 12),
    ("throttle_sw_thermal_seconds", "clocks_event_reasons_counters.sw_thermal_slowdown", 12),
    ("throttle_hw_thermal_seconds", "clocks_event_reasons_counters.hw_thermal_slowdown", 12),
    ("throttle_power_brake_seconds", "clocks_event_reasons_counters.hw_power_brake_slowdown", 12),
    ("ecc_corrected_errors", "ecc.errors.corrected.volatile.total", 0),
    ("ecc_uncorrected_errors", "ecc.errors.uncorrected.volatile.total", 0),
    ("ecc_corrected_lifetime_errors", "ecc.errors.corrected.aggregate.total", 0),
    ("ecc_uncorrected_lifetime_errors", "ecc.errors.uncorrected.aggregate.total", 0),
    ("remapped_correctable_rows", "remapped_rows.correctable", 0),
    ("remapped_uncorrectable_rows", "remapped_rows.uncorrectable", 0),
    ("row_remap_pending", "remapped_rows.pending", 0),
    ("row_remap_failed", "remapped_rows.failure", 0),
    ("pcie_generation", "pcie.link.gen.current", 0),
    ("pcie_max_generation", "pcie.link.gen.max", 0),
    ("pcie_width_lanes", "pcie.link.width.current", 0),
    ("pcie_max_width_lanes", "pcie.link.width.max", 0),
]
# nvidia-smi's words, as gpulore's numbers.
WORDS = {"No": 0, "Yes": 1, "None": 0, "Reset": 1, "Reboot": 2, "Drain P2P": 3, "Drain and Reset": 4}
IDENTITY = [("name", "name"), ("driver_version", "driver_version"), ("pci_bus_id", "pci.bus_id"), ("serial", "serial")]

# Reads `load seconds` lines, and answers each with the load's units of work per second.
JOB = f"""
import sys, time, torch
held = torch.zeros({HELD_MIB * MIB}, dtype=torch.uint8, device="cuda")
matrix = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
product, small = matrix @ matrix, torch.zeros(256, device="cuda").add_(1)
pinned = torch.zeros({256 * MIB}, dtype=torch.uint8).pin_memory()
def multiply():
    for _ in range(20): torch.mm(matrix, matrix, out=product)
    return 20
def upload():
    for _ in range(4): held[: len(pinned)].copy_(pinned, non_blocking=True)
    return 4 * len(pinned)
def launch():
    for _ in range(1000): small.add_(1)
    return 1000
print(torch.cuda.get_device_properties(0).uuid, flush=True)
for line in sys.stdin:
    load, seconds = line.split()
    began, done = time.perf_counter(), 0
    while time.perf_counter() - began < float(seconds):
        done += globals()[load]()
        torch.cuda.synchronize()
    print(done / (time.perf_counter() - began), flush=True)
"""

failures: list[str] = []


def check(what: str, passed: bool, evidence: object) -> None:
    print(f"{'ok  ' if passed else 'FAIL'} {what}: {evidence}", flush=True)
    if not passed:
        failures.append(what)


class Job:
    """The PyTorch process."""

    def __init__(self, folder: Path) -> None:
        script = folder / "known_load.py"
        script.write_text(JOB)
        self.process = subprocess.Popen(
            [sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.uuid = "GPU-" + self.reply().removeprefix("GPU-")

    def begin(self, load: str, seconds: float) -> None:
        print(load, seconds, file=self.process.stdin, flush=True)

    def reply(self) -> str:
        line = self.process.stdout.readline().strip() if self.process.stdout else ""
        if not line:
            sys.exit("the PyTorch job has failed; its error is above")
        return str(line)

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


class Gpulore:
    """A `gpulore serve` with its default interval, on a store of its own."""

    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary, self.data = binary, folder / "data"
        self.process: subprocess.Popen[bytes] | None = None
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.log = folder / "serve.log"
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"

    def start(self) -> None:
        with self.log.open("ab") as log:
            command = [str(self.binary), "serve", "--data-dir", str(self.data), "--listen", self.address]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log)
        self.await_ready()

    def await_ready(self) -> None:
        for _ in range(300):
            try:
                self.opener.open(f"http://{self.address}/readyz").close()
                return
            except OSError:
                time.sleep(0.1)
        sys.exit(f"gpulore did not become ready:\n{self.log.read_text()[-3000:]}")

    def stop(self) -> int:
        process, self.process = self.process, None
        if process is None:
            return 0
        process.terminate()
        return process.wait(20)

    def ask(self, question: str) -> Any:
        with self.opener.open(f"http://{self.address}/api/v1/{question}") as reply:
            return json.load(reply)

    def command(self, *arguments: str) -> int:
        return subprocess.run([str(self.binary), *arguments, "--data-dir", str(self.data)], check=False).returncode


def smi(uuid: str, query: str) -> list[list[str]] | None:
    """The rows of a query, or None if this nvidia-smi does not know it."""
    command = ["nvidia-smi", "-i", uuid, query, "--format=csv,noheader,nounits"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if done.returncode else [[cell.strip() for cell in row.split(",")] for row in done.stdout.splitlines()]


def number(column: str, cell: str) -> float | None:
    try:
        value = int(cell, 16) if cell.startswith("0x") else float(WORDS.get(cell, cell.lstrip("P")))
    except ValueError:
        return None
    return value / 1e6 if "_counters." in column else value


def compare_readings(gpulore: Gpulore, uuid: str, rows: list[tuple[str, str, float]], phase: str) -> None:
    """The two never read at the same instant, so gpulore's value must lie among nvidia-smi's of the same seconds."""
    theirs: list[list[str]] = []
    ours = []
    for _ in range(8):
        theirs += smi(uuid, "--query-gpu=" + ",".join(column for _, column, _ in rows)) or []
        ours.append(gpulore.ask(f"metrics?uuid={uuid}"))
        time.sleep(0.4)
    for position, (metric, column, slack) in enumerate(rows):
        expected = [value for row in theirs if (value := number(column, row[position])) is not None]
        found = [answer[metric] for answer in ours if answer[metric] is not None]
        if expected and found:
            value = statistics.median_low(found)
            agree = min(expected) - slack <= value <= max(expected) + slack
            check(f"{phase} {metric}", agree, f"{value}, nvidia-smi {min(expected):g} to {max(expected):g}")
        else:
            reason = ours[-1]["unavailable"].get(metric)
            check(
                f"{phase} {metric}", bool(theirs) and not expected, f"{found[:1] or reason}, nvidia-smi {expected[:1]}"
            )


def check_identity(gpulore: Gpulore, uuid: str) -> None:
    answer = gpulore.ask(f"metrics?uuid={uuid}")
    cells = (smi(uuid, "--query-gpu=" + ",".join(column for _, column in IDENTITY)) or [[]])[0]
    for (field, _), cell in zip(IDENTITY, cells, strict=True):
        check(field, answer[field] == (None if "N/A" in cell else cell), answer[field])
    links = subprocess.run(["nvidia-smi", "nvlink", "-s", "-i", uuid], capture_output=True, text=True, check=False)
    up = links.stdout.count("GB/s")
    check(
        "nvlink_active_links",
        (answer["nvlink_active_links"] or 0) == up,
        f"{answer['nvlink_active_links']}, nvidia-smi {up}",
    )
    print("unavailable:", json.dumps(answer["unavailable"]))


def check_processes(gpulore: Gpulore, job: Job) -> dict[int, float | None]:
    listed = smi(job.uuid, "--query-compute-apps=pid,used_memory") or []
    expected = {int(pid): number("", memory) for pid, memory in listed}
    rows = [row for row in gpulore.ask(f"processes?uuid={job.uuid}")["processes"] if row["type"] == "compute"]
    found = {row["pid"]: row["memory_used_mib"] for row in rows}
    agree = found.keys() == expected.keys() and all(abs((found[pid] or 0) - (expected[pid] or 0)) <= 1 for pid in found)
    check("process memory", agree, f"{found}, nvidia-smi {expected}")
    # The job has the GPU to itself, so a list that shows its memory leaves nothing out.
    answer = gpulore.ask(f"metrics?uuid={job.uuid}")
    unlisted = (answer["memory_used_mib"] or 0) - sum(mib or 0 for mib in found.values())
    if rows and answer["memory_used_mib"] is not None:
        check("process list is whole", answer["process_list_partial"] == 0, f"{unlisted} MiB are not listed")
    for row in rows:
        # In a container the driver may give another namespace's PID, which must stay without a name.
        script = "known_load.py" if row["pid"] == job.process.pid else None
        check(f"owner (the job is pid {job.process.pid})", row["script"] == script, json.dumps(row))
    return expected


def check_activity(gpulore: Gpulore, uuid: str) -> None:
    answer = gpulore.ask(f"metrics?uuid={uuid}")
    for metric in ("gpu_utilization_percent", "sm_active_percent", "tensor_active_percent"):
        if answer[metric] is not None:
            check(f"multiplying {metric} over 50", answer[metric] > 50, answer[metric])
    stats = gpulore.ask(f"stats?uuid={uuid}&window=8s&metrics=energy_joules,power_draw_watts")["gpus"][0]["metrics"]
    if stats["energy_joules"].get("increase") is not None:
        joules, watts = stats["energy_joules"]["increase"], stats["power_draw_watts"]["mean"]
        # Eight samples span seven seconds.
        check("energy of 7 s", math.isclose(joules, 7 * watts, rel_tol=0.2), f"{joules} J at {watts} W")


def check_pcie(gpulore: Gpulore, job: Job) -> None:
    job.begin("upload", 6)
    time.sleep(5)
    answer = gpulore.ask(f"metrics?uuid={job.uuid}")
    sent_kib = float(job.reply()) / 1024
    if answer["pcie_rx_kbps"] is not None:
        # The link also carries each packet's header.
        ratio = answer["pcie_rx_kbps"] / sent_kib
        check("PCIe traffic", 0.8 <= ratio <= 1.4, f"{answer['pcie_rx_kbps']} KiB/s for {sent_kib:.0f} KiB/s copied")


def check_history(gpulore: Gpulore, uuid: str, used_mib: float, processes: dict[int, float | None]) -> None:
    (gpu,) = gpulore.ask(f"peak?uuid={uuid}")["gpus"]
    check("peak after a restart", gpu["peak_percent"] >= 95, f"{gpu['peak_percent']}% at {gpu['peak_at']}")
    peak_mib = gpu["peak_memory_used_mib"]
    check("peak memory", peak_mib >= HELD_MIB and abs(peak_mib - used_mib) <= 64, f"{peak_mib}, nvidia-smi {used_mib}")
    history = gpulore.ask(f"process-history?uuid={uuid}")["processes"]
    for pid, mib in processes.items():
        found = [(row["peak_memory_mib"], row["running"]) for row in history if row["pid"] == pid]
        agree = len(found) == 1 and abs((found[0][0] or 0) - (mib or 0)) <= 64 and not found[0][1]
        check(f"history of exited pid {pid}", agree, f"peak MiB and running {found}, nvidia-smi {mib}")


def check_pause(gpulore: Gpulore) -> None:
    def open_devices() -> int:
        folder = Path(f"/proc/{gpulore.process.pid if gpulore.process else 0}/fd")
        return sum(str(fd.resolve()).startswith("/dev/nvidia") for fd in folder.iterdir())

    before = open_devices()
    status = gpulore.command("pause", "--for", "1m")
    check("pause lets go", status == 0 and open_devices() == 0, f"{before} open devices, then {open_devices()}")
    gpulore.command("resume")
    gpulore.await_ready()


def check_throughput(gpulore: Gpulore, job: Job, pairs: int) -> None:
    def rate(watched: bool) -> float:
        switch: Callable[[], object] = gpulore.start if watched else gpulore.stop
        if watched != (gpulore.process is not None):
            switch()
        job.begin("launch", 0.3)
        job.reply()
        job.begin("launch", 3)
        return float(job.reply())

    losses = []
    for pair in range(pairs):
        # The order alternates, so that a drift in speed cancels out.
        rates = {watched: rate(watched) for watched in ((True, False) if pair % 2 == 0 else (False, True))}
        losses.append(1 - rates[True] / rates[False])
    lost, margin = statistics.mean(losses), 2 * statistics.stdev(losses) / math.sqrt(pairs)
    evidence = f"{lost:.2%} ± {margin:.2%} (two standard errors) of {rates[False]:.0f} kernels/s, {pairs} pairs"
    check("throughput lost", lost - margin <= MOST_THROUGHPUT_LOST, evidence)
    if lost - margin <= MOST_THROUGHPUT_LOST < lost + margin:
        print(f"     the margin is too wide to show that it is under {MOST_THROUGHPUT_LOST:.1%}; raise --pairs")


def print_status(gpulore: Gpulore) -> None:
    status = gpulore.ask("status")
    for source in status["sources"]:
        print(f"source {source['name']} ({'ok' if source['ok'] else 'NOT ok'}): {source['detail']}")
    check("no rejected sample", status["rejected_samples"] == 0, status["rejected_samples"])
    check(
        "ticks",
        status["missed_ticks"] <= status["ticks"] / 100,
        f"{status['missed_ticks']} of {status['ticks']} missed",
    )
    spent, budget = status["driver_time_percent"], status["driver_budget_percent"]
    check("time in the driver", spent <= budget, f"{spent}% of a budget of {budget}%")
    check("fit for jobs", (code := gpulore.command("health")) == 0, f"gpulore health exits {code}")
    warnings = gpulore.ask("events?min_severity=warning")["events"]
    check("no warning", not warnings, [event["message"] for event in warnings])
    process = Path(f"/proc/{gpulore.process.pid if gpulore.process else 0}")
    print(*(line for line in (process / "status").read_text().splitlines() if line.startswith(("VmRSS", "RssAnon"))))
    for event in gpulore.ask("events")["events"]:
        print("event", event["kind"], event["message"])


def run(gpulore: Gpulore, job: Job, pairs: int, only_throughput: bool) -> None:
    if only_throughput:
        return check_throughput(gpulore, job, pairs)
    known = [row for row in COMPARABLE if smi(job.uuid, f"--query-gpu={row[1]}") is not None]
    print(
        "not compared, since this nvidia-smi lacks their columns:", [row[0] for row in COMPARABLE if row not in known]
    )
    gpulore.start()
    check_identity(gpulore, job.uuid)
    compare_readings(gpulore, job.uuid, known[:12], "idle")
    job.begin("multiply", 22)
    time.sleep(12)
    check_activity(gpulore, job.uuid)
    compare_readings(gpulore, job.uuid, known, "busy")
    processes = check_processes(gpulore, job)
    used_mib = number("", (smi(job.uuid, "--query-gpu=memory.used") or [[""]])[0][0]) or 0
    job.reply()
    check_pcie(gpulore, job)
    print_status(gpulore)
    check_pause(gpulore)
    check_throughput(gpulore, job, pairs)
    job.end()
    check("exit status", (status := gpulore.stop()) == 0, status)
    time.sleep(2)
    gpulore.start()
    check_history(gpulore, job.uuid, used_mib, processes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the gpulore to check")
    parser.add_argument("--pairs", type=int, default=10, help="rounds with and without gpulore, about 8 s a pair")
    parser.add_argument("--only-throughput", action="store_true", help="skip the comparisons")
    options = parser.parse_args()
    if options.pairs < 2:
        parser.error("--pairs must be at least 2")
    with tempfile.TemporaryDirectory(prefix="gpulore-") as folder:
        gpulore, job = Gpulore(options.binary.resolve(), Path(folder)), Job(Path(folder))
        try:
            run(gpulore, job, options.pairs, options.only_throughput)
        finally:
            job.end()
            gpulore.stop()
    print(f"FAILED: {', '.join(failures)}" if failures else "all agree")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
