"""The page's verdict, findings and events, and the way from each to its moment and its job."""

import re

import pytest
from browsing import settled, visit
from harness import eventually
from playwright.sync_api import expect


def test_the_verdict_comes_first_and_every_gpu_has_values_and_four_charts(page, demo):
    visit(page, demo)
    expect(page.locator(".simulated")).to_have_text("Simulated data")
    expect(page.locator(".view > :first-child .badge")).to_have_text(demo.ask("diagnose")["verdict"])
    expect(page.locator(".gpu")).to_have_count(8)
    expect(page.locator(".gpu .chart")).to_have_count(32)
    expect(page.locator(".gpu").first.locator(".value strong")).to_have_text(
        [re.compile(rf"\d{unit}$") for unit in ("%", " [MG]iB", " W", " °C")]
    )
    expect(page.locator(".gpu .holders").first).to_have_text("used by nlp")
    marked = [page.locator(".gpu").nth(index).locator('.mark[data-kind="xid"]').count() > 0 for index in range(8)]
    assert marked == [False] * 7 + [True]


def follow(page, kind):
    """Unfolds a finding and presses its button."""
    for rest in page.locator(".rest > summary").all():
        rest.click()
    finding = page.locator(f"details.{kind}").first
    finding.locator("summary").click()
    finding.get_by_role("link", name="Show from").click()
    return settled(page, lambda now: now.get("finding") == kind)


@pytest.mark.parametrize(
    ("kind", "window"),
    [
        ("thermal_throttle", {}),
        ("memory_leak", {}),
        ("memory_leak", {"start": "2026-02-28T20:00:00Z", "end": "2026-03-01T02:09:00Z"}),
    ],
)
def test_a_finding_leads_to_its_latest_episode_whole_and_is_still_shown(page, demo, kind, window):
    visit(page, demo, "&".join(f"{name}={value}" for name, value in window.items()))
    found = next(finding for finding in demo.ask("diagnose", **window)["findings"] if finding["kind"] == kind)
    shown = follow(page, kind)
    assert shown["start"] < shown["at"] == found["since"]
    assert shown["end"] > found["ended_at"] if found["ended_at"] else "end" not in shown
    expect(page.locator(".one-gpu h3")).to_have_text(f"GPU {found['index']}")
    first = page.locator(".finding").first.locator(f"details.{kind}[open]")
    expect(first).to_contain_text(found["advice"][:20])
    expect(first.locator(".since")).to_contain_text("ongoing" if found["active"] else "ended")
    expect(first).not_to_contain_text("MiB")


@pytest.mark.parametrize("kind", ["xid", "thermal_throttle"])
def test_the_address_of_a_notification_opens_its_episode_although_another_has_followed(page, demo, kind):
    findings = demo.ask("diagnose", end="2026-02-28T20:00:00Z", window="8h")["findings"]
    found = next(finding for finding in findings if finding["kind"] == kind)
    visit(page, demo, "host={host}&uuid={uuid}&finding={kind}&at={since}".format(**found))
    first = page.locator(".finding").first
    expect(first.get_by_text(found["advice"])).to_be_in_viewport()
    expect(first.locator(".since")).to_have_text(f"ended Feb 28, {found['ended_at'][11:16]}")
    expect(page.locator(".moment h2")).to_have_text(f"GPU {found['index']} at Feb 28, {found['since'][11:19]}")
    expect(page.locator(".moment .chosen")).to_contain_text("Slurm job")


def test_the_address_of_a_notification_opens_a_finding_of_a_host_without_gpus(page, node):
    node.drive({"fail.nvmlInit_v2": 18})
    node.serve(until="/healthz")
    found = eventually(lambda: node.ask("diagnose")["findings"])[0]
    visit(page, node, "host={host}&finding={kind}&at={since}".format(**found))
    expect(page.locator(".finding details.driver_unavailable[open]")).to_contain_text(found["advice"][:20])


@pytest.mark.parametrize("start", ["", "view=events&kinds=xid", "view=events&kinds=process_exited&end=07:00"])
def test_a_crash_leads_to_the_job_that_was_there_just_before(page, demo, start):
    visit(page, demo, start)
    if start:
        page.locator("a.time").first.click()
    else:
        follow(page, "xid")
    job = demo.ask("events", window="24h", kinds="xid")["events"][0]["slurm_job"]
    expect(page.locator(".moment .chosen")).to_contain_text(re.compile(f"sweep.py.*vision Slurm job {job}"))


def test_a_lost_gpu_names_its_last_process_is_ongoing_and_keeps_its_readings(page, node):
    sleeper = node.spawn("sleep", "300")
    node.drive({"gpus": 2, "gpu0.compute": f"{sleeper.pid}:900", "gpu0.sm_mhz": 1234})
    node.serve()
    eventually(lambda: node.ask("process-history")["count"])
    node.drive({"gpu0.fail": 15})
    eventually(lambda: node.ask("events", kinds="gpu_lost")["count"])
    visit(page, node, "view=events")
    lost = page.locator(".events tr", has_text="GPU lost")
    expect(lost.locator("td").last).to_have_text("ongoing")
    lost.locator("a.time").click()
    expect(page.locator(".moment .chosen")).to_contain_text(f"sleep pid {sleeper.pid}")
    visit(page, node, "index=0")
    page.locator(".readings").get_by_text("SM clock", exact=True).click()
    expect(page.locator(".extra .value")).to_have_text("SM clockpeak 1,234 MHz")


def test_an_episode_that_goes_on_is_tinted_and_marked(page, node):
    node.drive({"gpu0.throttle": 0x20, "gpu0.temp": 90, "gpu0.util": 90})
    node.serve()
    eventually(lambda: node.ask("events", kinds="throttle")["count"], within=60)
    visit(page, node)
    tint = page.locator('.mark[data-kind="throttle"] rect').first
    left, width = (float(tint.get_attribute(name).rstrip("%")) for name in ("x", "width"))
    assert width > 0 and left + width == pytest.approx(100)
    page.get_by_role("link", name="Events").click()
    expect(page.locator(".events tr", has_text="Throttle").locator("td").last).to_have_text("ongoing")
