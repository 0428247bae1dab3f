"""The generated stores of the history and load benchmarks, made once a day and kept under target/."""

import functools
import hashlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "suite"))

from harness import BINARY, ROOT, TARGET, Node

GENERATOR = BINARY.parent / "examples" / "synthetic"
GPUS = 8
# With the hour in which a 7-day window begins.
WEEK_HOURS = 7 * 24 + 1
MONTH_HOURS = 30 * 24
MIB = 1 << 20


@functools.cache
def folder() -> Path:
    """Today's cache, for this generator and this format. Any other is removed."""
    sources = [ROOT / "store/examples/synthetic.rs", ROOT / "docs/format.md"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    own = TARGET / "generated" / f"{time.strftime('%F', time.gmtime())}-{digest}"
    for other in own.parent.glob("*"):
        if other != own:
            shutil.rmtree(other)
    own.mkdir(parents=True, exist_ok=True)
    return own


def cached(name: str, make: Callable[[Path], object]) -> Path:
    path = folder() / name
    if not path.exists():
        print(f"Generating {name} ...", file=sys.stderr)
        draft = path.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        make(draft)
        draft.rename(path)
    return path


def end_hour() -> int:
    """Where all generated history ends, in hours since the epoch."""
    return int(
        (cached("end", lambda path: (path / "hour").write_text(str(int(time.time()) // 3600))) / "hour").read_text()
    )


def record(path: Path, first_hour: int, hours: int, metrics: str, flush_seconds: int = 3600) -> Any:
    """Records into a store, with short-lived processes in the last week, and returns what that cost."""
    arguments = (path, first_hour, hours, metrics, flush_seconds, end_hour() - WEEK_HOURS)
    return json.loads(subprocess.check_output([str(GENERATOR), "record", *map(str, arguments)]))


def store(hours: int, metrics: str) -> Path:
    """`metrics` is `core` (utilization, memory, power, temperature) or `catalogue` (all, and processes)."""
    return cached(f"{metrics}-{hours}h", lambda path: record(path, end_hour() - hours, hours, metrics))


def give(node: Node, source: Path) -> None:
    """Gives a node a copy of a store, and GPUs that go on where it ends."""
    shutil.copytree(source, node.dir / "data")
    node.drive({"gpus": GPUS, "gpu*.gpm": 1, "gpu*.util": 97, "gpu*.power_mw": 480_000, "gpu*.compute": "4001:40000"})


def allocated_bytes(path: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in path.rglob("*") if file.is_file())


def peak_resident_mib(pid: int) -> float:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def report(rows: list[tuple[str, str, str, bool | None]]) -> None:
    """Prints a table of (what, figure, target, whether it is met), and exits 1 if one is not."""
    print("| | Measured | Target | |\n|---|---|---|---|")
    for what, figure, target, is_met in rows:
        print(f"| {what} | {figure} | {target} | {'' if is_met is None else 'met' if is_met else 'MISSED'} |")
    sys.exit(any(is_met is False for *_, is_met in rows))
