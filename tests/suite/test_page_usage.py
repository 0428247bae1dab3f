"""The page's Usage view: its shares, its chart, its ranking and its downloads."""

import csv
import re

import pytest
from browsing import PHONE, settled, tile, visit
from playwright.sync_api import expect


def test_usage_has_no_share_above_all_and_tells_unknown_from_nobody(page, crowd, demo):
    visit(page, crowd, "view=usage&host=crowd&group=user")
    expect(tile(page, "Busy GPU-hours")).to_have_text("0.4 80% of held")
    expect(page.locator(".unheld")).to_contain_text("Another 0.4 GPU-hours were busy")
    expect(page.locator(".usage em")).to_have_text(["Owner unknown", "Not known"])
    visit(page, crowd, "view=usage&host=bare")
    expect(page.locator(".usage tbody td:first-child")).to_have_text("Not knownno process list was recorded")
    visit(page, demo, "view=usage&group=container&window=7d")
    expect(page.locator(".usage em")).to_have_text(["In no known container", "Nobody"])
    expect(page.locator(".usage tbody strong").first).to_have_text(re.compile(r"^[0-9a-f]{12} $"))


def test_the_chart_has_what_was_allocated_held_busy_and_unused_in_each_step(page, demo):
    visit(page, demo, "view=usage&index=7&start=2026-03-01T06:00:00Z&end=2026-03-01T08:00:00Z")
    chart = page.locator(".over-time .chart")
    expect(chart.locator(".layer")).to_have_count(4)
    # A trial works, crashes at 06:28, and a forgotten allocation follows at 06:35.
    for minute, text in (
        (12, r"Allocated1 GPUHeld1 GPUBusy0\.\d+ GPUsUnused0 GPUs"),
        (32, "Allocated0 GPUsHeld0 GPUsBusy0 GPUsUnused0 GPUs"),
        (62, "Allocated1 GPUHeld0 GPUsBusy0 GPUsUnused1 GPU"),
    ):
        chart.hover(position={"x": chart.bounding_box()["width"] * minute / 120, "y": 80})
        expect(page.locator("#tip")).to_have_text(re.compile(text))


def test_who_wastes_most_comes_first_and_leads_to_their_jobs(page, demo):
    page.set_viewport_size(PHONE)
    visit(page, demo, "view=usage")
    expect(page.locator(".usage tbody strong")).to_contain_text(["research", "robotics"])
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.get_by_role("link", name="robotics").click()
    page.locator(".jobs .job-link").first.click()
    expect(page.locator(".bottleneck")).to_have_text("A GPU went unused")


def test_where_no_user_is_known_jobs_are_ranked(page, night):
    visit(page, night, "view=usage")
    expect(page.get_by_label("Group by")).to_have_value("job")
    page.locator(".usage .job-link", has_text="pid:41").click()
    expect(page.locator(".job")).to_contain_text("early-job")


def downloaded(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).click()
    assert download.value.suggested_filename == "gpulore-usage.csv"
    return list(csv.DictReader(download.value.path().read_text().splitlines()))


def test_last_months_report_downloads_with_its_price_and_by_day(page, demo):
    visit(page, demo, "view=usage&group=account")
    page.get_by_role("link", name="Last month").click()
    page.get_by_label("Price of a GPU-hour").fill("2.5")
    shown = settled(page, lambda now: now.get("price") == "2.5")
    assert (shown["start"], shown["end"]) == ("2026-02-01T00:00:00Z", "2026-03-01T00:00:00Z")
    total = demo.ask("usage", month="2026-02", price_per_gpu_hour=2.5)["total"]
    expect(tile(page, "Cost")).to_contain_text(f"{total['cost']:,.2f}")
    whole, by_day = downloaded(page, "Download CSV"), downloaded(page, "CSV by day")
    assert {"language", "perception"} <= {row["key"] for row in whole}
    assert ("2026-02-28", "perception") in {(row["key"], row["then_key"]) for row in by_day}
    for rows in (whole, by_day):
        assert sum(float(row["cost"] or 0) for row in rows) == pytest.approx(total["cost"], rel=1e-3)


def test_a_download_carries_the_token_and_says_when_it_fails(page, node):
    (node.dir / "tokens").write_text("a-token-for-a-download\n")
    node.serve("--token-file", node.dir / "tokens")
    page.goto(f"{node.url}/#view=usage&group=gpu")
    page.get_by_label("Token").fill("a-token-for-a-download")
    page.keyboard.press("Enter")
    assert [row["index"] for row in downloaded(page, "Download CSV")] == ["0"]
    node.stop()
    page.get_by_role("button", name="Download CSV").click()
    expect(page.locator("button:invalid")).to_have_js_property(
        "validationMessage", "Nothing was saved: the server does not answer."
    )
