"""The generated stores of the history and load benchmarks, made once a day and kept under target/."""

import argparse
import functools
import hashlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "suite"))

from harness import BINARY, ROOT, TARGET, Node

GPUS = 8
# With the hour in which a 7-day window begins.
WEEK_HOURS = 7 * 24 + 1
MONTH_HOURS = 30 * 24
MIB = 1 << 20

# What was measured, the figure, its target, and whether that is met.
Row = tuple[str, str, str, bool | None]


def digest(*paths: Path) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


@functools.cache
def folder() -> Path:
    """Today's cache, for this generator. Any other is removed."""
    sources = sorted((ROOT / "store/examples/synthetic").glob("*.rs"))
    own = TARGET / "generated" / f"{time.strftime('%F', time.gmtime())}-{digest(*sources)}"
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


@dataclass(frozen=True)
class Build:
    """A release `gpulore`, with `examples/synthetic` beside it to write stores in its format."""

    name: str
    binary: Path

    @property
    def generator(self) -> Path:
        return self.binary.parent / "examples" / "synthetic"

    def record(self, path: Path, first_hour: int, hours: int, kind: str, flush_seconds: int = 3600) -> Any:
        """Records into a store, and returns what that cost."""
        short_processes_from = end_hour() - WEEK_HOURS if kind == "catalogue" else first_hour
        arguments = (path, first_hour, hours, kind, flush_seconds, short_processes_from)
        return json.loads(subprocess.check_output([str(self.generator), "record", *map(str, arguments)]))

    def store(self, hours: int, kind: str) -> Path:
        """`kind` is `core`, `eight`, `crowds` or `catalogue`, as the generator describes them."""
        stem = f"{self.name}-{kind}-{hours}h-"
        name = stem + digest(self.generator)
        for outdated in set(folder().glob(f"{stem}*")) - {folder() / name}:
            shutil.rmtree(outdated)
        return cached(name, lambda path: self.record(path, end_hour() - hours, hours, kind))

    def node(self, store: Path | None = None) -> Node:
        """A node that runs this build. It gets a copy of `store`, and GPUs that go on where that ends."""
        node = Node()
        node.binary = self.binary
        if store:
            shutil.copytree(store, node.dir / "data")
            busy = {"gpu*.gpm": 1, "gpu*.util": 97, "gpu*.power_mw": 480_000, "gpu*.compute": "4001:40000"}
            node.drive({"gpus": GPUS, **busy})
        return node


OWN = Build("own", BINARY)


def add_baseline_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline",
        metavar="GPULORE",
        type=lambda path: Build("baseline", Path(path).resolve()),
        help="another build to measure in the same run",
    )


def allocated_bytes(path: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in path.rglob("*") if file.is_file())


def peak_resident_mib(pid: int) -> float:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1024


def report(rows: list[Row], baseline: list[Row] | None = None) -> None:
    """Prints a table, and exits 1 if a target is missed. The baseline's rows go by position, and are not judged."""
    headings = ["", "Measured", *(["Baseline"] if baseline else []), "Target", ""]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for place, (what, figure, target, is_met) in enumerate(rows):
        verdict = "" if is_met is None else "met" if is_met else "MISSED"
        print(f"| {' | '.join([what, figure, *([baseline[place][1]] if baseline else []), target, verdict])} |")
    sys.exit(any(is_met is False for *_, is_met in rows))
