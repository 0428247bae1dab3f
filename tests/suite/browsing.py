"""Fixtures and helpers for the page's tests, which drive headless Chromium against the real binary."""

import shutil
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest
from harness import Node, eventually
from playwright.sync_api import expect, sync_playwright

START = datetime(2026, 3, 1, tzinfo=UTC)
# No job of the demo begins or ends in the half hour after this.
CALM_TIME = START + timedelta(hours=10, minutes=8)
HOSTILE = "<img src=x onerror=alert(1)>\u202e\x1b[2J\"'&amp;"
PHONE = {"width": 390, "height": 800}
GPU_COLUMNS = "timestamp, index, uuid, name, utilization.gpu [%]"
PROCESS_COLUMNS = "timestamp, gpu_uuid, pid, process_name, used_gpu_memory [MiB]"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        assert path, "chromium is missing: run .ci/install"
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """A page that fails its test on a script error, a dialog, a breach of its policy or a request to another host."""
    faults = []
    context = browser.new_context(locale="en-US", timezone_id="UTC", viewport={"width": 1280, "height": 900})
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog) or dialog.dismiss())
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: urlsplit(request.url).hostname != "127.0.0.1" and faults.append(request.url))
    yield page
    context.close()
    assert faults == []


@contextmanager
def without_driver():
    with Node() as node:
        node.env["GPULORE_NVML_LIB"] = str(node.dir / "no-such-library")
        yield node


def import_log(node, name, lines, *flags):
    (node.dir / name).write_text("\n".join(lines) + "\n")
    node.cli("import", node.dir / name, *flags)


def import_night(node):
    """An hour of one GPU: a one-sample spike, ten minutes without samples, and one process after another."""
    gpus = ["timestamp, index, uuid, name, utilization.gpu [%], memory.used [MiB], power.draw [W], temperature.gpu"]
    apps = ["timestamp, gpu_uuid, pid, process_name, used_gpu_memory [MiB]"]
    for second in [*range(1500), *range(2100, 3600)]:
        at = (START + timedelta(seconds=second)).isoformat()
        gpus.append(f"{at}, 0, GPU-a, {HOSTILE}, {100 if second == 905 else 20} %, 2048 MiB, 150.00 W, 60")
        apps.append(
            f"{at}, GPU-a, 41, early-job, 1024 MiB" if second < 1500 else f"{at}, GPU-a, 42, {HOSTILE}, 2048 MiB"
        )
    import_log(node, "gpus.csv", gpus, "--host", "lab")
    import_log(node, "apps.csv", apps, "--host", "lab")


@pytest.fixture(scope="session")
def night():
    with without_driver() as node:
        import_night(node)
        node.serve(until="/healthz")
        yield node


@pytest.fixture(scope="session")
def crowd():
    """A log without processes, and one with 600 of them that hold a GPU for half of its busy hour."""
    with without_driver() as node:
        for host in ("bare", "crowd"):
            rows = [f"{minute(m)}, 0, GPU-{host}, T4, 80" for m in range(60)]
            import_log(node, "gpus.csv", [GPU_COLUMNS, *rows], "--host", host)
        stays = [(m, pid) for m in range(30) for pid in range(600) if pid // 40 == m // 2]
        rows = [f"{minute(m)}, GPU-crowd, {7000 + pid}, job{pid}x, {9000 - pid} MiB" for m, pid in stays]
        import_log(node, "apps.csv", [PROCESS_COLUMNS, *rows], "--host", "crowd")
        node.serve(until="/healthz")
        yield node


@pytest.fixture(scope="session")
def demo():
    with Node() as node:
        node.set_clock(CALM_TIME.timestamp())
        node.serve("--demo")
        yield node


def visit(page, node, state=""):
    page.goto("about:blank")
    page.clock.set_system_time(node.now())
    page.goto(f"{node.url}/#{state}")
    expect(page.locator("#app:not([aria-busy]) footer")).to_be_visible()


def address(page):
    return dict(parse_qsl(urlsplit(page.url).fragment))


def point_at(page, minute):
    """Moves the mouse to a minute of the night on its first chart."""
    box = page.locator(".chart").first.bounding_box()
    page.mouse.move(box["x"] + box["width"] * minute / 60, box["y"] + box["height"] / 2)


def minute_of(stamp):
    return (datetime.fromisoformat(stamp) - START) / timedelta(minutes=1)


def minute(count):
    return (START + timedelta(minutes=count)).isoformat()


def refresh(page):
    """Has the page's next refresh come now."""
    page.clock.fast_forward(6000)


def settled(page, has):
    """The address, once it meets `has` and the page is drawn for it."""
    eventually(lambda: page.evaluate("true") and has(address(page)))
    page.evaluate("new Promise(requestAnimationFrame)")
    expect(page.locator("#app:not([aria-busy])")).to_be_visible()
    return address(page)


def tile(page, label):
    return page.locator(".tiles div", has=page.get_by_text(label, exact=True)).locator("dd")
