"""The page in headless Chromium, against the real binary."""

import re
import shutil
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest
from harness import Node, eventually
from playwright.sync_api import expect, sync_playwright

START = datetime(2026, 3, 1, tzinfo=UTC)
HOSTILE = "<img src=x onerror=alert(1)>\u202e\x1b[2J\"'&amp;"
# An import drops terminal codes, such as colours.
SHOWN_AS = "<img src=x onerror=alert(1)>\\u{202e}\"'&amp;"
TOKEN = "a-token-that-only-this-test-knows"
VIEWS = ["", "index=0", "view=processes", "view=usage&group=process", "view=events&kinds=process_started"]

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


@pytest.fixture(scope="module")
def night():
    with without_driver() as node:
        import_night(node)
        node.serve(until="/healthz")
        yield node


@pytest.fixture(scope="module")
def demo():
    with Node() as node:
        node.serve_demo()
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


def test_the_verdict_comes_first_and_every_gpu_has_values_and_four_charts(page, demo):
    visit(page, demo)
    expect(page.locator(".simulated")).to_have_text("Simulated data")
    expect(page.locator(".view > :first-child .badge")).to_have_text(demo.ask("diagnose")["verdict"])
    expect(page.locator(".gpu")).to_have_count(8)
    expect(page.locator(".gpu .chart")).to_have_count(32)
    expect(page.locator(".gpu").first.locator(".value strong")).to_have_text(
        [re.compile(rf"\d{unit}$") for unit in ("%", " [MG]iB", " W", " °C")]
    )
    marked = [page.locator(".gpu").nth(index).locator('.mark[data-kind="xid"]').count() > 0 for index in range(8)]
    assert marked == [False] * 7 + [True]


def test_a_finding_has_advice_and_leads_to_its_gpu_and_time(page, demo):
    visit(page, demo)
    leak = next(finding for finding in demo.ask("diagnose")["findings"] if finding["kind"] == "memory_leak")
    for rest in page.locator(".rest > summary").all():
        rest.click()
    finding = page.locator("details.memory_leak").first
    finding.locator("summary").click()
    expect(finding).to_contain_text(leak["advice"][:20])
    finding.get_by_role("link").click()
    expect(page.locator(".one-gpu h3")).to_have_text("GPU 5")
    expect(page.locator(".moment")).to_contain_text("embed_server.py")


def test_processes_usage_and_events_each_have_a_view(page, demo):
    visit(page, demo)
    page.get_by_role("link", name="Processes").click()
    page.get_by_role("searchbox").fill("user:research")
    page.keyboard.press("Enter")
    expect(page.locator(".process strong").first).to_have_text("ipykernel_launcher")
    assert set(page.locator(".process strong").all_inner_texts()) == {"ipykernel_launcher"}

    page.get_by_role("link", name="Usage").click()
    expect(page.locator(".usage tbody strong").first).to_have_text("nlp")
    page.get_by_label("Sort by").select_option("idle")
    expect(page.locator(".usage tbody strong").first).to_have_text("research")

    page.get_by_role("link", name="Events").click()
    page.get_by_label("Show").select_option("xid")
    expect(page.locator(".events .severity")).to_have_text([re.compile("XID")] * 2)


def test_a_chart_keeps_a_spike_in_its_band_and_shows_a_gap_as_a_gap(page, night):
    visit(page, night)
    assert page.locator(".chart .line").first.get_attribute("d").count("M") == 2
    assert page.locator(".chart .gaps").first.get_attribute("d").count("M") == 1
    point_at(page, 905 / 60)
    expect(page.locator("#tip")).to_contain_text("20% to 100%")
    point_at(page, 30)
    expect(page.locator("#tip")).to_contain_text("No sample")


def test_dragging_zooms_a_click_shows_who_ran_and_the_address_holds_both(page, night):
    visit(page, night)
    point_at(page, 10)
    page.mouse.down()
    point_at(page, 20)
    page.mouse.up()
    expect(page.locator(".chart .gaps").first).to_have_attribute("d", "")
    assert [minute_of(address(page)[end]) for end in ("start", "end")] == pytest.approx([10, 20], abs=0.2)
    page.locator(".chart").first.click()
    expect(page.locator(".moment tbody")).to_contain_text("early-job")

    shown = page.locator(".range summary").inner_text()
    visit(page, night, urlsplit(page.url).fragment)
    expect(page.locator(".moment tbody")).to_contain_text("early-job")
    expect(page.locator(".range summary")).to_have_text(shown)


def test_a_moment_in_a_gap_is_unknown_rather_than_empty(page, night):
    visit(page, night, "host=lab&at=2026-03-01T00:30:00Z")
    expect(page.locator(".moment")).to_contain_text("not known")


def test_the_keyboard_alone_picks_a_moment_and_zooms(page, night):
    visit(page, night)
    while not page.locator(".chart:focus").count():
        page.keyboard.press("Tab")
    for key in ["Home", *["ArrowRight"] * 5, "Enter"]:
        page.keyboard.press(key)
    expect(page.locator(".moment")).to_contain_text("early-job")
    assert minute_of(address(page)["at"]) == pytest.approx(5, abs=0.1)
    page.keyboard.press("Escape")
    expect(page.locator(".moment")).to_have_count(0)
    for key in [*["Shift+ArrowRight"] * 10, "Enter"]:
        page.keyboard.press(key)
    eventually(lambda: page.evaluate("location.hash.includes('end=')"))
    assert [minute_of(address(page)[end]) for end in ("start", "end")] == pytest.approx([5, 15], abs=0.1)


def test_a_tap_picks_a_moment(browser, night):
    with browser.new_context(has_touch=True, is_mobile=True, viewport={"width": 390, "height": 800}) as phone:
        page = phone.new_page()
        visit(page, night)
        page.locator(".chart").first.tap(position={"x": 20, "y": 20})
        expect(page.locator(".moment")).to_contain_text("early-job")


def test_a_typed_range_is_shown(page, night):
    visit(page, night)
    page.locator(".range summary").click()
    page.get_by_label("From").fill("2026-03-01T00:40")
    page.get_by_role("button", name="Show").click()
    expect(page.locator(".range summary")).to_contain_text("00:40")
    assert address(page) == {"start": "2026-03-01T00:40:00Z", "end": "2026-03-01T01:00:00Z"}


@pytest.mark.parametrize("view", VIEWS)
def test_hostile_names_stay_text_and_fit_a_phone(page, night, view):
    page.set_viewport_size({"width": 360, "height": 740})
    visit(page, night, f"{view}&at=2026-03-01T00:50:00Z")
    expect(page.locator(".view")).to_contain_text(SHOWN_AS)
    expect(page.locator(".moment")).to_contain_text(SHOWN_AS)
    expect(page.locator("img")).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize(
    "state", ["window=soon", "index=9", "host=<b>x", "view=usage&sort=x", "view=processes&start=x"]
)
def test_a_bad_address_says_what_is_wrong_and_offers_a_way_out(page, night, state):
    visit(page, night, state)
    expect(page.locator(".empty")).to_contain_text("cannot be shown")
    page.get_by_role("link", name="Start over").click()
    expect(page.locator(".chart")).to_have_count(4)


def test_no_driver_and_no_data_are_said(page, night):
    visit(page, night, "window=1h")
    expect(page.locator(".warnings")).to_contain_text("No live readings")
    page.get_by_role("link", name="Show all that is stored").click()
    expect(page.locator(".chart")).to_have_count(4)
    with without_driver() as new:
        new.serve(until="/healthz")
        visit(page, new)
        expect(page.locator(".warnings")).to_contain_text("no-such-library")
        expect(page.locator(".empty")).to_contain_text("Nothing has been recorded yet")


def test_it_follows_the_systems_theme_until_told_otherwise(page, night):
    def is_dark():
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    visit(page, night)
    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_label("Switch between light and dark").click()
    visit(page, night)
    assert not is_dark()


def test_live_values_follow_the_driver_and_are_marked_old_when_the_server_goes(page, node):
    node.drive({"gpu0.util": 37})
    node.serve()
    visit(page, node)
    utilization = page.locator('[data-metric="gpu_utilization_percent"] .value strong')
    expect(utilization).to_have_text("37%")
    node.stop()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(page.locator("#app")).to_have_class("outdated")
    node.drive({"gpu0.util": 73})
    node.serve()
    expect(utilization).to_have_text("73%")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_busy_server_is_asked_again(page, night):
    page.route("**/api/v1/history?*", lambda route: route.fulfill(status=429, headers={"Retry-After": "1"}), times=2)
    visit(page, night)
    expect(page.locator(".chart")).to_have_count(4)


def test_a_token_is_asked_for_and_never_put_in_an_address(page, node):
    (node.dir / "tokens").write_text(TOKEN + "\n")
    node.serve("--token-file", node.dir / "tokens")
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(f"{node.url}/#view=events")
    for token, then in [("wrong", ".notice"), (f" {TOKEN} ", ".events")]:
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        expect(page.locator(then)).to_be_visible()
    page.reload()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("Token")).to_be_focused()
    assert TOKEN not in "".join([page.url, *addresses, page.evaluate("JSON.stringify([localStorage, sessionStorage])")])


@pytest.mark.parametrize(
    ("flags", "tabs", "charts"),
    [(["--no-processes"], ["GPUs", "Usage", "Events"], 4), (["--tools", "list_gpus"], ["GPUs"], 0)],
)
def test_what_is_switched_off_is_not_offered(page, node, flags, tabs, charts):
    node.drive({"gpu0.util": 37})
    node.serve(*flags)
    visit(page, node)
    expect(page.locator("header nav a")).to_have_text(tabs)
    expect(page.locator(".value strong").first).to_have_text("37%")
    expect(page.locator(".chart")).to_have_count(charts)
    visit(page, node, "view=processes&at=now")
    expect(page.locator(".view")).to_contain_text("switched off")
    expect(page.locator(".moment")).to_contain_text("switched off")


def test_a_thousand_gpus_open_on_their_hosts_and_come_in_pages(page):
    gpus = [(f"node{host}", index) for host in range(120) for index in range(8)] + [("big", i) for i in range(40)]
    times = [(START + timedelta(minutes=minute)).isoformat() for minute in range(3)]
    rows = [f"{at},{host},{index},GPU-{host}-{index},T4,{index}" for at in times for host, index in gpus]
    with without_driver() as node:
        import_log(node, "export.csv", ["timestamp,host,index,uuid,name,gpu_utilization_percent", *rows])
        node.serve(until="/healthz")
        visit(page, node)
        expect(page.locator(".hosts h2")).to_have_text("121 hosts")
        expect(page.locator(".hosts tbody tr")).to_have_count(50)
        page.get_by_role("searchbox").fill("BIG")
        page.keyboard.press("Enter")
        expect(page.locator(".hosts tbody tr")).to_have_count(1)
        expect(page.locator('td[data-label="Busy in window"]')).to_have_text("0.39 h")
        page.get_by_role("link", name="big", exact=True).click()
        page.get_by_role("link", name="Next").click()
        expect(page.locator(".gpu h3")).to_have_text([f"GPU {index}" for index in range(16, 32)])
        expect(page.locator(".gpu .value").first).to_contain_text("peak 16%")


def test_a_fleet_opens_on_its_hosts(page, node, victoria_metrics):
    victoria_metrics.start()
    node.env |= {
        "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": victoria_metrics.otlp_url,
        "OTEL_METRIC_EXPORT_INTERVAL": "1000",
    }
    node.drive({"gpu0.util": 37})
    node.serve("--host-name", "node7", "--otlp-step", "1s")
    with Node() as desk:
        desk.serve("--fleet-url", victoria_metrics.url, until="/healthz")
        eventually(lambda: victoria_metrics.flush() or desk.ask("gpus")["ok_count"])
        visit(page, desk, "window=15m")
        expect(page.locator(".hosts tbody tr")).to_contain_text("37%")
        page.get_by_role("link", name="node7", exact=True).click()
        expect(page.locator(".value strong").first).to_have_text("37%")
