"""The page's charts: reading them, zooming, and picking a moment."""

import itertools
import re
import subprocess
from urllib.parse import urlsplit

import pytest
from browsing import (
    PHONE,
    address,
    minute_of,
    point_at,
    refresh,
    settled,
    tile,
    visit,
)
from harness import eventually
from playwright.sync_api import expect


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


def test_a_past_window_has_its_own_figures_and_live_ones_say_now(page, demo):
    visit(page, demo)
    expect(tile(page, "Hottest now")).to_contain_text("°C")
    temperature = page.locator('.gpu [data-metric="temperature_celsius"] .value').nth(2)
    expect(temperature).to_contain_text("now")
    window = {"start": "2026-03-01T02:40:00Z", "end": "2026-03-01T03:10:00Z"}
    visit(page, demo, "start={start}&end={end}".format(**window))
    own = demo.ask("stats", index=2, **window)["gpus"][0]["metrics"]["temperature_celsius"]
    expect(temperature).to_have_text(f"Temperature{own['mean']:.0f} °Cmeanpeak {own['max']} °C")
    expect(tile(page, "Hottest in this window")).to_have_text(f"{own['max']} °C on GPU 2")
    expect(page.locator(".view")).not_to_contain_text(re.compile(r"(%|GiB|W|°C) ?now"))


def test_the_clicked_gpu_comes_first_stays_in_view_and_closing_does_not_scroll(page, demo):
    visit(page, demo)
    chart = page.locator(".gpu").nth(5).locator(".chart").first
    chart.evaluate("chart => chart.scrollIntoView({block: 'end'})")
    chart.click(position={"x": 100, "y": 20})
    expect(page.locator(".moment h2")).to_contain_text("GPU 5 at")
    expect(page.locator(".moment tbody tr").first).to_contain_text("embed_server.py")
    expect(page.locator(".moment .chosen")).to_have_count(1)
    box = chart.bounding_box()
    assert 0 < box["y"] < page.locator(".moment").bounding_box()["y"] - box["height"]
    # A locator's click would scroll first.
    close = page.get_by_role("link", name="Close").bounding_box()
    page.mouse.click(close["x"] + 9, close["y"] + 9)
    expect(page.locator(".moment")).to_have_count(0)
    assert chart.bounding_box() == box


def test_an_empty_gpu_is_not_taken_for_an_empty_machine(page, demo):
    visit(page, demo, "index=3&at=2026-03-01T08:40:00Z")
    expect(page.locator(".moment .none")).to_have_text("No process was on GPU 3. On the other GPUs:")
    expect(page.locator(".moment tbody")).to_contain_text("chat_server.py")
    page.locator(".moment .allocation a").click()
    expect(page.locator(".job")).to_contain_text("distill.py")


def test_a_moment_outside_a_chosen_window_is_dropped_and_the_usual_window_moves_to_it(page, demo):
    visit(page, demo, "window=1h&at=2026-03-01T03:00:00Z")
    assert (address(page), page.locator(".moment").count()) == ({"window": "1h"}, 0)
    visit(page, demo, "at=2026-02-27T15:00:00Z")
    expect(page.locator(".range summary")).to_have_text("Feb 27, 14:50 – Feb 27, 15:10")
    expect(page.locator(".moment-line")).to_have_count(32)


@pytest.mark.parametrize("typed", ["03:12", "1772334720"])
def test_a_moment_can_be_typed_into_the_address(page, demo, typed):
    visit(page, demo, f"index=2&at={typed}")
    assert address(page)["at"] == "2026-03-01T03:12:00Z"
    expect(page.locator(".moment h2")).to_have_text("GPU 2 at Mar 1, 03:12:00")


def test_a_moment_that_is_no_time_is_said_to_be_none(page, night):
    visit(page, night, "at=teatime")
    expect(page.locator(".moment .none")).to_contain_text("teatime")
    expect(page.locator(".chart")).to_have_count(4)
    expect(page.locator("body")).not_to_contain_text("Invalid Date")


def test_the_cursor_keeps_its_time_through_a_zoom_and_reads_the_new_chart(page, night):
    visit(page, night)
    page.locator(".chart").first.focus()
    for key in ["Home", *["ArrowRight"] * 15]:
        page.keyboard.press(key)
    expect(page.locator("#tip")).to_contain_text("20% to 100%")
    for key in "+++":
        page.keyboard.press(key)
    zoomed = settled(page, lambda now: "end" in now and minute_of(now["end"]) < 21)
    assert [minute_of(zoomed[end]) for end in ("start", "end")] == pytest.approx([13.1, 20.6], abs=0.1)
    expect(page.locator("#tip")).to_have_text("Mar 1, 00:15:0020%")


def test_zooming_out_goes_on_following_and_stops_at_what_is_stored(page, demo):
    visit(page, demo, "index=4&window=6h")
    zoom_out = page.get_by_text("Zoom out")
    for window in ("18h", None):
        zoom_out.click()
        last = settled(page, lambda now, window=window: now.get("window") == window)
        expect(page.locator(".range summary")).to_contain_text("– now")
    assert last == {"index": "4", "start": demo.ask("status")["oldest_sample_at"]}
    expect(zoom_out).not_to_have_attribute("href", re.compile(""))


@pytest.mark.parametrize("view", ["", "index=0", "view=processes"])
def test_times_do_not_overprint_on_a_phone(page, demo, view):
    page.set_viewport_size(PHONE)
    visit(page, demo, f"{view}&window=1m")
    axes = page.locator(".axis:visible").all()
    assert axes
    for axis in axes:
        boxes = [label.bounding_box() for label in axis.locator("text:visible").all()]
        assert boxes and all(a["x"] + a["width"] < b["x"] for a, b in itertools.pairwise(boxes))


def test_a_picked_reading_comes_into_view_in_words_and_a_counter_as_its_rate(page, demo):
    page.set_viewport_size(PHONE)
    visit(page, demo, "index=2&at=2026-03-01T03:00:00Z&start=2026-03-01T02:50:00Z&end=2026-03-01T03:10:00Z")
    readings = page.locator(".readings")
    for text in ("Clocks held down byheat", "PCIe lanes16P"):
        expect(readings).to_contain_text(text)
    expect(readings).not_to_contain_text(re.compile("mask|joules|MiB(?!/s)"))
    readings.get_by_text("Energy").click()
    expect(page.locator(".extra .value")).to_have_text(re.compile(r"Energy, as powerpeak 5\d\d W"))
    expect(page.locator(".extra .chart")).to_be_in_viewport(ratio=1)
    readings.get_by_text("Clocks held down by").click()
    expect(page.locator(".extra .value")).to_have_text("Clocks held down by heat, share of timepeak 100%")


def test_a_reading_that_is_sampled_less_often_has_no_gaps_between_its_samples(page, demo):
    visit(page, demo, "index=4&metric=pcie_width_lanes&start=2026-03-01T09:30:00Z&end=2026-03-01T09:40:00Z")
    assert page.locator(".extra .line").get_attribute("d").count("M") == 1


def test_every_chart_takes_the_keyboard(page, demo):
    visit(page, demo)
    page.locator(".chart").first.focus()
    page.keyboard.press("Tab")
    expect(page.locator(".chart:focus")).to_have_attribute("aria-label", re.compile("^Memory of GPU 0"))
    expect(page.locator('.chart[tabindex="0"]')).to_have_count(32)


def test_the_range_picker_keeps_what_is_typed_refuses_a_wild_year_and_closes_on_escape(page, demo):
    visit(page, demo, "index=4&window=1m")
    summary = page.locator(".range summary")
    summary.click()
    page.get_by_label("From").fill("2026-03-01T04:40")
    page.get_by_label("From").blur()
    before = summary.inner_text()
    eventually(lambda: refresh(page) or summary.inner_text() != before)
    expect(page.get_by_label("From")).to_have_value("2026-03-01T04:40")
    page.get_by_label("To", exact=True).fill("20260-03-01T05:00")
    page.get_by_role("button", name="Show").click()
    expect(page.locator(".range input:invalid")).to_have_count(1)
    page.keyboard.press("Escape")
    expect(page.get_by_label("From")).to_be_hidden()
    assert address(page) == {"index": "4", "window": "1m"}


@pytest.mark.parametrize(("typed", "meant"), [("3am", "2026-02-28T18:00"), ("yesterday+22:00", "2026-02-28T13:00")])
def test_a_spoken_time_is_in_the_browsers_zone(browser, demo, typed, meant):
    with browser.new_context(timezone_id="Asia/Tokyo") as in_tokyo:
        page = in_tokyo.new_page()
        visit(page, demo, f"index=2&at={typed}")
        assert address(page)["at"] == f"{meant}:00Z"


def test_a_past_peak_is_of_the_limit_of_its_time_and_a_pause_is_ongoing(page, node):
    node.drive({"gpu0.power_mw": 490_000})
    node.serve()
    end = eventually(lambda: (status := node.ask("status"))["ticks"] > 2 and status["newest_sample_at"])
    node.drive({"gpu0.power_mw": 90_000, "gpu0.power_limit_mw": 100_000})
    eventually(lambda: node.ask("metrics", index=0)["power_limit_watts"] == 100)
    visit(page, node, f"window=1m&end={end}")
    expect(page.locator('[data-metric="power_draw_watts"] .peak')).to_have_text("peak 490 W of 500 W")
    subprocess.run([node.binary, "pause"], env=node.env, check=True)
    eventually(lambda: node.ask("events", kinds="gap")["count"])
    visit(page, node, "view=events")
    expect(page.locator(".events tr", has_text="Gap").locator("td").last).to_have_text("ongoing")


def test_a_storm_of_events_hides_no_worse_mark(page, node):
    node.env["GPULORE_INTERVAL"] = "200ms"
    node.drive({"gpus": 8})
    node.serve()
    node.drive({"gpu0.xids": "48"})
    eventually(lambda: node.ask("events", kinds="xid")["count"])
    node.drive({f"gpu{index}.xids": "13 31 43 45" for index in range(1, 8)})
    eventually(lambda: node.ask("events")["count"] > 20)
    # A lower limit stands in for a longer storm.
    page.route(
        re.compile("events.*limit=300"), lambda route: route.continue_(url=route.request.url.replace("=300", "=9"))
    )
    visit(page, node)
    expect(page.locator(".notes")).to_contain_text("the newest and the worst")
    expect(page.locator(".gpu").first.locator(".mark.critical").first).to_be_attached()
