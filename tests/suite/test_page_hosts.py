"""The page with several hosts: imported logs and fleets."""

from datetime import timedelta

from browsing import GPU_COLUMNS, START, import_log, minute, visit, without_driver
from harness import Node, eventually
from playwright.sync_api import expect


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


def test_a_fleet_opens_on_its_hosts_and_has_their_usage_and_jobs(page, node, victoria_metrics):
    victoria_metrics.start()
    node.env |= {
        "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT": victoria_metrics.otlp_url,
        "OTEL_METRIC_EXPORT_INTERVAL": "1000",
    }
    sleeper = node.spawn("sleep", "300")
    node.drive({"gpu0.util": 37, "gpu0.compute": f"{sleeper.pid}:900"})
    node.serve("--host-name", "node7", "--otlp-step", "1s")
    with Node() as desk:
        desk.serve("--fleet-url", victoria_metrics.url, until="/healthz")
        eventually(lambda: victoria_metrics.flush() or desk.ask("gpus")["ok_count"])
        visit(page, desk, "window=15m")
        expect(page.locator(".hosts tbody tr")).to_contain_text("37%")
        page.get_by_role("link", name="node7", exact=True).click()
        expect(page.locator(".value strong").first).to_have_text("37%")
        eventually(lambda: victoria_metrics.flush() or desk.ask("jobs")["count"])
        page.get_by_role("link", name="Usage").click()
        expect(page.locator(".over-time .chart")).to_be_visible()
        page.get_by_role("link", name="Jobs").click()
        page.locator(".jobs .job-link").click()
        expect(page.locator(".job")).to_contain_text("sleep")
        expect(page.locator(".gpus .chart")).to_have_count(4)


def test_an_import_shows_at_the_next_refresh_with_its_span_its_peak_and_its_ended_trouble(page):
    columns = f"{GPU_COLUMNS}, temperature.gpu, clocks_throttle_reasons.active"
    with without_driver() as node:
        import_log(node, "a.csv", [GPU_COLUMNS, *(f"{minute(m)}, 0, GPU-a, T4, 10" for m in range(60))], "--host", "a")
        node.serve(until="/healthz")
        visit(page, node, f"start={START:%F}T00:00:00Z&end={START:%F}T12:00:00Z")
        hot = [f"{minute(m)}, 0, GPU-b, T4, 77, {'90, 0x20' if m < 150 else '60, 0x0'}" for m in range(120, 180)]
        import_log(node, "b.csv", [columns, *hot], "--host", "b")
        page.clock.fast_forward(31_000)
        row = page.locator(".hosts tbody tr").first
        expect(row.locator("td")).to_have_text(
            ["b1 × T4", "Thermal throttle, ended", "77%", "0.77 h", "Mar 1, 02:00 to Mar 1, 03:00"], timeout=10_000
        )

        page.set_viewport_size({"width": 800, "height": 800})
        assert row.locator("td").first.bounding_box()["width"] > 100
        assert page.evaluate("document.documentElement.scrollWidth") == 800

        visit(page, node, f"start={START:%F}T00:10:00Z&end={START:%F}T00:20:00Z")
        for host, text in (("b", "The store holds Mar 1, 02:00 to Mar 1, 03:00"), ("", "10%")):
            expect(page.get_by_label("Host").locator("option")).to_have_text(["All", "a", "b"])
            page.get_by_label("Host").select_option(host)
            expect(page.locator(".view")).to_contain_text(text)
