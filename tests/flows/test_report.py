"""The report, in a browser."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from execubench.common.hashing import sha256_file
from execubench.store.opening import LocalStore
from tests.support import cell_of
from tests.support.records import recorded_runs, reported
from tests.support.scripted_engine import planned, scripted_job

MARKUP = "</script><script>alert(1)</script><img src=x onerror=alert(2)><!--"
LONG, SHORT = (f"{tokens}-token prompt, 16 new tokens" for tokens in (128, 32))
FORMULA = "=cmd|' /C calc'!A0"


def assert_quiet(tab):
    assert tab.errors == []
    assert tab.requests
    assert [url for url in tab.requests if not url.startswith(("file:", "data:"))] == []


@pytest.mark.parametrize("campaign", [False, True], ids=["one file", "campaign"])
def test_a_number_leads_to_its_formula_hash_and_raw_line(tab, plain_cli, finished, monkeypatch, campaign):
    if campaign:
        monkeypatch.setattr("execubench.report.results.MAX_JOBS", 1)
    report = reported(LocalStore(plain_cli.store)) if campaign else Path(finished["results"], "report.html")
    assert len(list(report.parent.glob("**/*.html"))) == (3 if campaign else 1)
    page = tab.page
    requests = Path(finished["jobs"][0]["raw"], "requests.jsonl")
    page.goto(report.as_uri())
    number = page.locator("#Results tr", has_text=LONG).locator("[data-metric=decode_tps]")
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
    expect(opened.locator("dt").first).to_have_text("sampled_tokens")
    text = opened.locator("pre.raw").text_content()
    line = int(opened.locator("summary").first.inner_text().split()[-1])
    assert text == requests.read_text().split("\n")[line - 1]
    assert json.loads(text)["bucket"] == "p128-d16"
    expect(page.get_by_role("group", name="Memory, MiB")).to_be_visible()
    assert_quiet(tab)


def test_a_sort_survives_a_filter_and_the_page_says_what_did_not_run(tab, finished):
    (page := tab.page).goto(Path(finished["results"], "report.html").as_uri())
    expect(page.locator("figure", has_text="prompt tokens").first).to_be_attached()
    work = page.locator("[data-table=speed] td:nth-child(2)")
    page.locator("[data-table=speed]").get_by_role("button", name="first token").click()
    ascending = work.all_inner_texts()
    page.keyboard.press("Enter")
    assert sorted(ascending) == [LONG, SHORT]
    assert work.all_inner_texts() == ascending[::-1]
    expect(page.locator(".banner", has_text="Not run: gsm8k")).to_contain_text("--data-dir DIR")

    (search := page.get_by_label("Filter")).fill("speed")
    assert work.all_inner_texts() == ascending[::-1]
    expect(search).to_be_focused()
    search.fill("P32 tiny")
    expect(work).to_have_text([SHORT])
    search.fill("smoke:all")
    expect(page.locator("#Jobs a")).to_have_text(["smoke, replicate 1"])
    search.fill("bfcl:simple_python")
    expect(page.get_by_role("status")).to_contain_text("Nothing matches")
    assert_quiet(tab)


@pytest.mark.parametrize("campaign", [False, True], ids=["one file", "campaign"])
def test_back_closes_a_dialog_and_returns_to_the_same_place(tab, plain_cli, finished, monkeypatch, campaign):
    monkeypatch.setattr("execubench.report.results.MAX_JOBS", 1 if campaign else 60)
    (page := tab.page).goto(reported(LocalStore(plain_cli.store)).as_uri())
    page.locator("#Ranking [data-metric=accuracy]").click()
    page.go_back()
    expect(page.locator("dialog")).to_be_hidden()

    page.get_by_label("Filter").fill("tiny")
    page.locator("#Jobs a").first.scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    page.locator("#Jobs a").first.click()
    page.get_by_role("heading", name="Timeline").wait_for()
    page.go_back()
    expect(page.get_by_label("Filter")).to_have_value("tiny")
    assert page.evaluate("scrollY") == place > 500

    page.locator("#Charts").get_by_role("button").first.press("Enter")
    page.locator("dialog").get_by_role("link", name=re.compile("^line")).click()
    page.get_by_role("heading", name="Timeline").wait_for()
    page.go_back()
    expect(page.locator("#Ranking")).to_be_visible()
    expect(page.locator("dialog")).to_be_hidden()


def test_a_wrong_answer_says_what_was_expected_and_why(tab, finished):
    (page := tab.page).goto(Path(finished["results"], "report.html").as_uri())
    page.locator("#Ranking [data-metric=accuracy]").click()
    page.locator("dialog").get_by_role("link", name=re.compile("^line")).click()
    expect(page.locator("#job summary .wrong")).to_have_count(4)
    page.locator("#job summary").first.click()
    opened = page.locator("details[open]")
    expect(opened).to_contain_text(re.compile("Question.*Reply.*Expected", re.DOTALL))
    expect(opened.locator(".expected")).to_contain_text('"')
    expect(opened.locator(".why")).to_contain_text("does not hold an accepted answer")


def test_several_models_keep_their_colours_and_a_failure_leads_to_its_log(tab, store):
    (run,) = recorded_runs("several_models", store.root)
    (page := tab.page).goto(Path(run["results"], "report.html").as_uri())

    expect(page.locator("#Ranking td:first-child")).to_have_text(["tiny", "worse", "brokenfailed"])
    expect(page.locator("[data-table=quality] tr", has_text="up to 2 tokens")).to_have_count(2)
    styles = page.locator(".series").evaluate_all("all => all.map(each => [each.dataset.name, each.style.color])")
    assert len(styles) > 6
    assert len({tuple(each) for each in styles}) == len({colour for _, colour in styles}) == 2
    expect(page.locator("#Charts figure").first.locator("[data-name=tiny] .job")).to_have_count(2)
    expect(page.locator("#Trade-offs figure").first).to_contain_text(re.compile("frontier.*tiny"))

    notice = page.locator(".banner.bad").first
    assert notice.bounding_box()["y"] < page.locator("#Ranking").bounding_box()["y"]
    notice.get_by_role("link").first.click()
    log = page.get_by_role("link", name="server.log").evaluate("link => link.href")
    assert page.locator("pre.log").inner_text().strip() in Path(log.removeprefix("file://")).read_text()
    assert_quiet(tab)


def test_a_published_pages_command_runs_in_its_folder(tab, plain_cli, finished):
    plain_cli("publish", "latest", "--out", "out")
    (page := tab.page).goto((plain_cli.folder / "out/report.html").as_uri())
    page.locator("#Ranking [data-metric=decode_tps]").click()
    _, *command = page.locator("pre.command").inner_text().split()
    plain_cli.folder /= "out"
    assert "sampled_tokens=" in plain_cli(*command).stdout
    assert (
        (plain_cli.folder / "README.md").read_text().split("\n## ")[1].startswith("tiny on host\n\n| model | smoke |")
    )


def test_a_phones_screen_needs_no_sideways_scrolling_and_can_be_dark(tab, finished):
    (page := tab.page).set_viewport_size({"width": 360, "height": 740})
    page.goto(Path(finished["results"], "report.html").as_uri())
    for shown in ("[data-metric=decode_tps]", "#Jobs li span"):
        box = page.locator(shown).first.bounding_box()
        assert box["x"] + box["width"] <= page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("[data-table=speed] .sort").first.bounding_box()["height"] >= 44
    page.locator("#Jobs a").first.click()
    page.get_by_role("heading", name="Timeline").wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light


def test_markup_in_a_reply_and_a_formula_in_a_name_stay_text(tab, store):
    store.seal(scripted_job(planned("smoke", rows=1), lambda ask: MARKUP, store.raw("a"), name=FORMULA).folder)
    (page := tab.page).goto((report := reported(store)).as_uri())
    expect(page.locator("#Ranking td").first).to_have_text(FORMULA)
    page.locator("#Jobs a").click()
    page.locator("#job summary").click()
    expect(page.locator("pre.reply").first).to_have_text(MARKUP)
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 2
    assert f",'{FORMULA}," in (report.parent / "cells.csv").read_text()
    assert_quiet(tab)
