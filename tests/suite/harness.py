"""Runs the binary, the stand-in driver and real backends on loopback, for the suite and the benchmarks."""

import contextlib
import functools
import itertools
import json
import os
import shutil
import socket
import struct
import subprocess
import tempfile
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
# .ci/run names the debug build here.
BINARY = Path(os.environ.get("GPULORE", TARGET / "release" / "gpulore")).resolve()
TOOLS = Path(os.environ.get("CI_TOOLS", TARGET / "tools"))
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# The demo's story follows the clock, so its tests set that. By default it is the hour in which the fewest jobs run.
DEMO_TIME = datetime.fromisoformat(os.environ.get("DEMO_TIME", "2026-03-01T09:15:45Z")).timestamp()
# Below the ports that the kernel gives to connections, so that none is taken between its choice and its use.
# Workers that run side by side have no port in common.
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
OWN_PORTS = range(10_000 + WORKER, 20_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
PORTS = itertools.islice(itertools.cycle(OWN_PORTS), os.getpid() * 997 % len(OWN_PORTS), None)


def tool(name: str) -> Path:
    """A program that `.ci/install` provides."""
    path = TOOLS / "bin" / name
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: run .ci/install")
    return path


@functools.cache
def c_library(source_folder: str, name: str) -> Path:
    """Builds the C files of a folder under tests/."""
    folder = TARGET / "stand-in"
    folder.mkdir(parents=True, exist_ok=True)
    built = folder / f"building-{threading.get_native_id()}"
    sources = sorted((ROOT / "tests" / source_folder).glob("*.c"))
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", built, *sources, "-lpthread", "-ldl"], check=True)
    return built.rename(folder / name)


def free_port() -> int:
    for port in itertools.islice(PORTS, 1000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def eventually(check: Callable[[], T], within: float = 30) -> T:
    """The first true result of `check`. A failed assertion or connection means not yet."""
    deadline = time.monotonic() + within
    while True:
        try:
            if result := check():
                return result
            raise AssertionError(f"still {result!r} after {within} s")
        except (AssertionError, OSError):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def fetch(url: str, body: bytes | None = None, headers: Mapping[str, str] | None = None) -> tuple[int, str]:
    """The status and text of a GET or, with a body, a POST."""
    try:
        with DIRECT.open(urllib.request.Request(url, body, dict(headers or {})), timeout=300) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.code, refusal.read().decode()


class Sandbox:
    """A temporary folder and the processes started for it, all gone at the end of a `with`."""

    def __init__(self) -> None:
        self.dir = Path(tempfile.mkdtemp(prefix="gpulore-"))
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._children: list[subprocess.Popen[bytes]] = []

    def spawn(self, *command: str | Path, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
        with (self.dir / "log").open("ab") as log:
            self._children.append(subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log))
        return self._children[-1]

    def log(self) -> str:
        path = self.dir / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    def close(self) -> None:
        for child in self._children:
            child.kill()
            child.wait()
        shutil.rmtree(self.dir)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None) -> None:
        if kind is not None:
            print(self.log()[-3000:])
        self.close()


class Node(Sandbox):
    """A machine with stand-in GPUs. tests/driver/README.md lists the keys of `drive`."""

    binary: Path = BINARY
    server: subprocess.Popen[bytes]

    def __init__(self) -> None:
        super().__init__()
        self._script: dict[str, object] = {}
        self._clock_ahead = 0.0
        (self.dir / "kmsg").touch()
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.dir),
            "TZ": "UTC",
            "LD_LIBRARY_PATH": str(c_library("driver", "libnvidia-ml.so.1").parent),
            "STANDIN_SCRIPT": str(self.dir / "script"),
            "GPULORE_DATA_DIR": str(self.dir / "data"),
            "GPULORE_KERNEL_LOG": str(self.dir / "kmsg"),
        }
        self.drive({})

    def drive(self, changes: Mapping[str, object]) -> None:
        """Changes what the driver reports. None removes a key."""
        self._script.update(changes)
        draft = self.dir / "script.draft"
        draft.write_text("".join(f"{key}={value}\n" for key, value in self._script.items() if value is not None))
        draft.rename(self.dir / "script")

    def set_clock(self, seconds: float) -> None:
        """Sets the wall clock of the programs that are started from here on."""
        self._clock_ahead = seconds - time.time()
        (self.dir / "clocks").write_bytes(struct.pack("qq", round(self._clock_ahead * 1000), 0))
        self.env["LD_PRELOAD"] = str(c_library("driver/shim", "machine.so"))
        self.env["SHIM_CLOCKS"] = str(self.dir / "clocks")

    def use_real_processes(self) -> None:
        """Lets gpulore look up the PIDs that the driver lists, also in a container."""
        self.env["LD_PRELOAD"] = str(c_library("driver/shim", "machine.so"))
        self.env["SHIM_HOST_PIDS"] = "1"

    def now(self) -> float:
        return time.time() + self._clock_ahead

    def serve_demo(self, *flags: str | Path) -> None:
        self.set_clock(DEMO_TIME)
        self.serve("--demo", *flags)

    def serve(self, *flags: str | Path, until: str = "/readyz") -> None:
        self.server = self.spawn(self.binary, "serve", "--listen", f"127.0.0.1:{self.port}", *flags, env=self.env)
        eventually(lambda: fetch(self.url + until)[0] == 200, within=60)

    def stop(self) -> None:
        self.server.terminate()
        if status := self.server.wait(20):
            raise AssertionError(f"gpulore exited with {status}")

    def ask(self, question: str, **arguments: object) -> Any:
        status, text = fetch(f"{self.url}/api/v1/{question}?{urllib.parse.urlencode(arguments)}")
        if status != 200:
            raise AssertionError(f"{status}: {text}")
        return json.loads(text)

    def cli(self, *arguments: object) -> Any:
        """A command's JSON."""
        command = [str(self.binary), *map(str, arguments), "--json"]
        return json.loads(subprocess.run(command, env=self.env, stdout=subprocess.PIPE, check=True).stdout)


class VictoriaMetrics(Sandbox):
    """A real one, with Prometheus's names and without caches. It listens once `start` is called."""

    process: subprocess.Popen[bytes]

    def __init__(self) -> None:
        super().__init__()
        self.otlp_url = f"{self.url}/opentelemetry/v1/metrics"

    def start(self, *flags: str) -> None:
        settings = {
            "httpListenAddr": f"127.0.0.1:{self.port}",
            "storageDataPath": self.dir / "data",
            "retentionPeriod": "100y",
            "loggerLevel": "ERROR",
            "opentelemetry.usePrometheusNaming": "true",
            "dedup.minScrapeInterval": "1ms",
            "search.disableCache": "true",
            "search.latencyOffset": "0s",
        }
        self.process = self.spawn(tool("victoria-metrics"), *(f"-{k}={v}" for k, v in settings.items()), *flags)
        eventually(lambda: fetch(f"{self.url}/health")[0] == 200)

    def flush(self) -> None:
        """Makes what it has received searchable."""
        fetch(f"{self.url}/internal/force_flush")
