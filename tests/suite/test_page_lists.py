"""The page's lists: searching, paging and their words."""

import re

from browsing import settled, visit
from playwright.sync_api import expect


def test_processes_usage_and_events_each_have_a_view(page, demo):
    visit(page, demo)
    page.get_by_role("link", name="Processes").click()
    page.get_by_role("searchbox").fill("user:research")
    page.keyboard.press("Enter")
    expect(page.locator(".process strong")).to_have_text(["distill.py", "train_audio.py", "ipykernel_launcher"])

    page.get_by_role("link", name="Usage").click()
    expect(page.locator(".usage tbody strong").first).to_have_text("research")
    page.get_by_label("Sort by").select_option("held")
    expect(page.locator(".usage tbody strong").first).to_have_text("nlp")

    page.get_by_role("link", name="Events").click()
    page.locator(".events").get_by_label("Show").select_option("xid")
    expect(page.locator(".events .severity")).to_have_text([re.compile("XID")] * 2)


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    settled(page, lambda now: now.get("search", "") == text)


def test_whatever_a_row_shows_finds_it(page, demo):
    visit(page, demo, "view=processes&window=30m")
    running = {process["script"]: process for process in demo.ask("processes")["processes"]}
    trial, server = running["sweep.py"], running["chat_server.py"]
    searches = {
        trial["slurm_job"]: {"sweep.py"},
        f"Slurm job {trial['slurm_job']}": {"sweep.py"},
        "python sweep.py": {"sweep.py"},
        "vision": {"sweep.py"},
        "user:SEARCH": {"embed_server.py"},
        f"pod serving/{server['pod']}": {"chat_server.py"},
        f"python3 · pid {server['pid']}": {"chat_server.py"},
        "GPU 5": {"embed_server.py"},
    }
    for text, scripts in searches.items():
        search(page, text)
        assert set(page.locator(".process strong").all_inner_texts()) == scripts, text


def test_a_match_outside_the_window_is_offered_and_the_box_agrees_with_the_list(page, demo):
    visit(page, demo, "view=processes&window=2m")
    everyone = page.locator(".processes h2").first.inner_text()
    search(page, "distill")
    expect(page.locator(".empty")).to_contain_text("ran from Mar 1, 08:20")
    page.go_back()
    expect(page.get_by_role("searchbox")).to_have_value("")
    expect(page.locator(".processes h2").first).to_have_text(everyone)
    search(page, "distill")
    page.get_by_role("link", name="Show that time").click()
    expect(page.locator(".process strong").first).to_have_text("distill.py")
    search(page, "")
    expect(page.locator(".processes")).to_contain_text("chat_server.py")


def test_a_long_list_is_paged_and_searched_to_its_end(page, crowd):
    visit(page, crowd, "view=processes&host=crowd&page=23")
    page.get_by_role("link", name="Next").click()
    expect(page.get_by_label("Pages")).to_contain_text("576 to 600 of 600")
    expect(page.locator(".process strong").last).to_have_text("job599x")
    expect(page.get_by_role("link", name="Next")).to_have_count(0)
    for text in ("JOB590x", "7590"):
        search(page, text)
        expect(page.locator(".process strong")).to_have_text(["job590x"])
    visit(page, crowd, "view=processes&host=crowd")
    expect(page.locator(".view")).not_to_contain_text("limit")


def test_each_view_has_a_title_of_its_own(page, night):
    visit(page, night)
    for tab in ("Processes", "Events", "GPUs"):
        page.get_by_role("link", name=tab, exact=True).click()
        expect(page).to_have_title(f"{tab} · lab · gpulore")
