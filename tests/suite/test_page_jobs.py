"""The page's Jobs view, on the demo's stories."""

import re
from urllib.parse import urlsplit

import pytest
from browsing import PHONE, address, visit
from playwright.sync_api import expect


def test_jobs_are_searched_and_sorted_and_each_has_an_address(page, demo):
    visit(page, demo)
    page.get_by_role("link", name="Jobs", exact=True).click()
    ids = page.locator(".jobs .job-link")
    expect(ids.first).to_have_text(demo.ask("jobs")["jobs"][0]["job_id"])
    page.get_by_label("Sort by").select_option("gpu_hours")
    expect(page.locator(".jobs tbody tr").first).to_contain_text("pretrain.py")
    page.get_by_role("searchbox").fill("NLP out of gpu memory")
    expect(ids).to_have_text(["run:finetune"])
    ids.click()
    expect(page.locator(".job h2")).to_have_text("run:finetune likely out of GPU memory, status 1")

    visit(page, demo, urlsplit(page.url).fragment)
    expect(page).to_have_title(re.compile("^run:finetune"))
    expect(page.locator(".finding .severity")).to_contain_text(["Likely OOM"])
    neighbour = demo.ask("job", job="finetune")["gpus"][0]["shared_with"][0]
    page.locator(".gpu").get_by_role("link", name=neighbour).click()
    expect(page.locator(".job")).to_contain_text("sweep.py")


def test_a_report_has_its_bottleneck_its_charts_and_its_host_and_fits_a_phone(page, demo):
    page.set_viewport_size(PHONE)
    job = demo.ask("jobs", name="train_audio")["jobs"][0]["job_id"]
    visit(page, demo, f"view=jobs&job={job}")
    expect(page.locator(".bottleneck")).to_have_text("The GPU waited for the CPU")
    expect(page.locator(".job")).to_contain_text(demo.ask("job", job=job)["bottleneck"]["advice"])
    expect(page.locator(".cpu tr", has_text="Cores used")).to_contain_text("2 of 2")
    expect(page.locator(".gpus .chart .line[d^=M]")).to_have_count(4)
    expect(page.locator(".machine .chart .line[d^=M]")).to_have_count(4)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    page.locator(".chart").first.click()
    expect(page.locator(".moment .chosen")).to_contain_text("train_audio.py")


def test_a_gpu_that_was_never_used_is_marked(page, demo):
    visit(page, demo, f"view=jobs&job={demo.ask('jobs', name='distill')['jobs'][0]['job_id']}")
    expect(page.locator(".gpus .gpu", has_text="never used").locator("h3")).to_have_text("GPU 3")


def test_two_runs_are_compared(page, demo):
    visit(page, demo, "view=jobs&job=bs64")
    page.get_by_label("With").select_option("run:bs32")
    row = page.locator(".comparison tr", has_text="Ran for")
    expect(row.locator("td")).to_have_text(["Ran for", "20m", "36m", "-44%"])
    assert address(page)["compare"] == "run:bs32"


@pytest.mark.parametrize(
    ("start", "link", "heading"),
    [
        ("view=events&kinds=xid", ".events .job-link", "died of an XID"),
        ("index=7&finding=xid", ".asked .job-link", "died of an XID"),
        ("view=processes&search=chat_server&window=15m", ".processes .job-link", "running"),
        # That label has been used again since.
        ("view=processes&search=bs32&start=2026-02-28T08:00&end=2026-02-28T09:00", ".processes .job-link", "bs32@"),
    ],
)
def test_events_findings_and_processes_link_to_their_own_job(page, demo, start, link, heading):
    visit(page, demo, start)
    page.locator(link).first.click()
    expect(page.locator(".job h2")).to_contain_text(heading)


def test_an_unknown_job_names_the_nearest(page, demo):
    visit(page, demo, "view=jobs&job=bs65")
    expect(page.locator(".empty")).to_contain_text("run:bs64")
    visit(page, demo, "view=jobs&job=pretrain")
    page.get_by_role("link", name="Search all jobs for it").click()
    expect(page.locator(".jobs .owner")).to_have_text(["nlp python pretrain.py"] * 3)
