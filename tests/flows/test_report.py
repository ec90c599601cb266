"""The report, in a browser."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from execubench.common.hashing import sha256_file
from execubench.store.local import LocalStore
from tests.support import cell_of
from tests.support.reports import reported
from tests.support.scripted_engine import planned, scripted_job

MARKUP = "</script><script>alert(1)</script><img src=x onerror=alert(2)><!--"
FORMULA = "=cmd|' /C calc'!A0"


def assert_quiet(tab):
    assert tab.errors == []
    assert tab.requests
    assert [url for url in tab.requests if not url.startswith(("file:", "data:"))] == []


@pytest.mark.parametrize("campaign", [False, True], ids=["one file", "campaign"])
def test_a_number_leads_to_its_formula_hash_and_raw_line(tab, cli, finished, monkeypatch, campaign):
    if campaign:
        monkeypatch.setattr("execubench.report.html.MAX_JOBS", 1)
    report = reported(LocalStore(cli.store)) if campaign else Path(finished["results"], "report.html")
    assert len(list(report.parent.glob("**/*.html"))) == (3 if campaign else 1)
    page = tab.page
    requests = Path(finished["jobs"][0]["raw"], "requests.jsonl")
    page.goto(report.as_uri())
    number = page.locator("tr", has_text="speed p128-d16").locator("[data-metric=decode_tps]")
    shown = float(number.inner_text().split()[0].replace(",", ""))
    assert shown == pytest.approx(cell_of(finished, "speed", "p128-d16")["metrics"]["decode_tps"]["value"], rel=0.01)

    number.click()
    evidence = page.locator("dialog")
    expect(evidence).to_contain_text(f"sha256 {sha256_file(requests)}")
    expect(evidence).to_contain_text("sampled_tokens - 1")
    link = evidence.get_by_role("link", name="requests.jsonl").evaluate("link => link.href")
    assert link == requests.as_uri()

    evidence.get_by_role("link", name=re.compile("^lines")).click()
    opened = page.locator("details[open]")
    text = opened.locator("pre.raw").inner_text()
    line = int(opened.locator("summary").inner_text().split()[-1])
    assert text == requests.read_text().split("\n")[line - 1]
    assert json.loads(text)["bucket"] == "p128-d16"
    expect(page.get_by_role("img", name="Memory, MiB")).to_be_visible()
    assert_quiet(tab)


def test_the_table_sorts_and_filters_and_the_page_says_what_was_left_out(tab, finished):
    (page := tab.page).goto(Path(finished["results"], "report.html").as_uri())
    speeds = page.locator("#Results table").first
    cells = speeds.locator("td:nth-child(3)")
    speeds.get_by_role("button", name="first token").click()
    ascending = cells.all_inner_texts()
    speeds.get_by_role("button", name="first token").click()
    assert sorted(ascending) == ["speed p128-d16", "speed p32-d16"]
    assert cells.all_inner_texts() == ascending[::-1]
    expect(page.locator("[id='Left out or flagged']")).to_contain_text("--data-dir DIR")
    page.get_by_label("Filter").fill("P32 tiny")
    expect(page.locator("#Results td:nth-child(3)")).to_have_text(["speed p32-d16"])
    assert_quiet(tab)


def test_a_phones_screen_needs_no_sideways_scrolling_and_can_be_dark(tab, finished):
    (page := tab.page).set_viewport_size({"width": 360, "height": 740})
    page.goto(Path(finished["results"], "report.html").as_uri())
    number = page.locator("[data-metric=decode_tps]").first.bounding_box()
    assert number["x"] + number["width"] <= page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator("#Jobs a").first.click()
    page.get_by_role("heading", name="Timeline").wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_markup_in_a_reply_and_a_formula_in_a_name_stay_text(tab, store):
    store.seal(scripted_job(planned("smoke", rows=1), lambda ask: MARKUP, store.raw("a"), name=FORMULA).folder)
    (page := tab.page).goto((report := reported(store)).as_uri())
    expect(page.locator("#Results td").first).to_have_text(FORMULA)
    page.locator("#Jobs a").click()
    page.locator("#job summary").click()
    expect(page.locator("pre.reply").first).to_have_text(MARKUP)
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 2
    assert f",'{FORMULA}," in (report.parent / "cells.csv").read_text()
    assert_quiet(tab)
