"""The page as a whole: what it offers, what it does with bad input, and how it fares when its server does not."""

import re
import signal

import pytest
from browsing import PHONE, refresh, visit, without_driver
from harness import eventually
from playwright.sync_api import expect

# An import drops terminal codes, such as colours.
SHOWN_AS = "<img src=x onerror=alert(1)>\\u{202e}\"'&amp;"
TOKEN = "a-token-that-only-this-test-knows"
VIEWS = ["", "index=0", "view=processes", "view=usage&group=process", "view=events&kinds=process_started"]
VIEWS += ["view=jobs", "view=jobs&job=42"]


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


def test_selected_text_stops_no_refresh_and_a_hung_server_is_noticed_above_the_tabs(page, node):
    page.set_viewport_size(PHONE)
    node.drive({"gpu0.util": 37})
    node.serve()
    visit(page, node)
    page.locator(".hint").select_text()
    node.drive({"gpu0.util": 73})
    utilization = page.locator('[data-metric="gpu_utilization_percent"] .value strong')
    eventually(lambda: refresh(page) or utilization.inner_text() == "73%")
    assert page.evaluate("getSelection().toString()").startswith("The line is the mean")
    node.server.send_signal(signal.SIGSTOP)
    # A question's own timeout is 30 s.
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer", timeout=20_000)
    page.evaluate("scrollTo(0, 0)")
    banner = page.get_by_role("alert").bounding_box()
    assert banner["y"] + banner["height"] <= page.locator("header").bounding_box()["y"]
    node.server.send_signal(signal.SIGCONT)
    expect(page.get_by_role("alert")).to_have_count(0)
