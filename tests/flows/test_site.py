"""Names, a published folder that grows, and pages at a phone's width."""

import json
import random
from datetime import UTC, datetime, timedelta
from itertools import combinations

import pytest
from playwright.sync_api import expect

from benchmarks.synthetic import Campaign
from execubench.analysis.merging import merged_grid
from execubench.analysis.summarise import rebuild
from execubench.common.hashing import sha256_file
from execubench.errors import ExecubenchError
from execubench.publish.build import build_publication
from execubench.publish.checking import verify_publication
from execubench.report.figures import number
from execubench.report.results import PAGE, write_grid, write_report, write_results
from execubench.store.base import new_run_id
from execubench.store.opening import LocalStore
from execubench.workloads.ifeval import Followed, what_was_missed
from tests.support import PROGRAMS, TINY, copy_of_tiny
from tests.support.browser import open_tab
from tests.support.local_runs import outcome_of_run
from tests.support.other_models import with_other_weights
from tests.support.records import reported

pytestmark = pytest.mark.integration
SPEED = {"name": "speed", "prompt_tokens": [32], "steps": [4], "rows": 1}


@pytest.fixture
def phone_tab():
    with open_tab(390, 800, has_touch=True) as tab:
        yield tab
        assert tab.errors == []


def results_of(store, model, workloads=(SPEED,), days_ago=0, **settings):
    grid = outcome_of_run(store, model, list(workloads), **settings).grid
    created = datetime.now(UTC) - timedelta(days=days_ago)
    grid = grid.model_copy(update={"created": created, "run_id": new_run_id(created)})
    write_grid(grid, store)
    return write_results(rebuild(grid, store, None), store)


def copy(folder, padding=0):
    copy_of_tiny(folder, "model", lambda data: data + bytes(16 * padding))
    return folder / "model.pte"


def test_a_site_of_three_runs_verifies_and_has_each_model_under_one_name(store, tmp_path, tab):
    a, b, c = (copy(tmp_path / name, at) for at, name in enumerate("abc"))
    site = tmp_path / "site"
    named = {"title": "Our <models>", "device_names": {"host": "Build server"}}
    runs = [
        results_of(store, a, days_ago=60, models=[str(a), str(b)], **named),
        results_of(store, c, days_ago=30),
        results_of(store, {"model": str(a), "name": "Small"}),
    ]
    assert len(store.job_ids()) == 3  # A name is in no key.
    for run in runs:
        build_publication(run, site, None)
        (site / ".nojekyll").touch()
    assert verify_publication(site).outcome == "verified"
    assert (site / ".nojekyll").exists()
    tab.page.goto((site / "index.html").as_uri())
    expect(tab.page.locator("h1").first).to_have_text("Our <models>")
    assert sorted(tab.page.locator("#Ranking .model").all_inner_texts()) == ["Small", "b/model", "c/model"]
    expect(tab.page.locator("#Results")).to_contain_text("on Build server")
    expect(tab.page.locator("#Jobs")).to_contain_text("on Build server")

    before = (site / "publication.json").read_bytes()
    with pytest.raises(ExecubenchError, match="from another store"):
        build_publication(results_of(LocalStore(tmp_path / "other"), a), site, None)
    (site / "notes.txt").write_text("mine")
    with pytest.raises(ExecubenchError, match=r"notes\.txt: was added"):
        build_publication(runs[0], site, None)
    assert (site / "publication.json").read_bytes() == before


def test_the_versions_of_a_replaced_file_have_their_labels_and_a_large_change_is_listed(store, tmp_path, tab):
    for day in (1, 2):
        model = copy(tmp_path / "nightly", day)
        results = results_of(store, model, label=f"nightly-2027-01-0{day}")
    names = {job.model for job in merged_grid(store, []).jobs}
    assert names == {"model · nightly-2027-01-01", "model · nightly-2027-01-02"}

    def with_history(change, is_over_margin):
        page = (results / "report.html").read_text()
        head, _, rest = page.partition('<script id="data" type="application/json">')
        text, _, tail = rest.partition("</script>")
        data = json.loads(text)
        for series in data["history"]:
            series["points"][-1] |= {"change": change, "is_over_margin": is_over_margin, "said": "+41.0%"}
        file = tmp_path / f"{change}.html"
        file.write_text(f'{head}<script id="data" type="application/json">{json.dumps(data)}</script>{tail}')
        tab.page.goto(file.as_uri())
        return tab.page.locator("#History")

    expect(with_history("within_noise", False)).to_contain_text("No change is over its margin")
    expect(with_history("noise_unknown", True)).to_contain_text("not known to be beyond the noise")
    tab.page.locator("#History .point").last.click()
    expect(tab.page.locator("dialog")).to_contain_text("nightly-2027-01-02")


def test_several_devices_open_with_a_table_and_have_a_frontier_each(store, tab):
    campaign = Campaign(store, generations=10, samples_each=3, sample_files=1)
    for place in (0, 1, 16, 17):
        campaign.add_job(6 * place)
    tab.page.goto(reported(store).as_uri())
    assert tab.page.locator("section").first.get_attribute("id") == "By device"
    rows = tab.page.locator("[data-table=devices] tr")
    assert (rows.count(), rows.nth(1).locator("[data-metric=decode_tps]").count()) == (3, 2)
    tab.page.get_by_label("Show:").select_option("first token, ms")
    assert rows.nth(1).locator("[data-metric=ttft_ms]").count() == 2
    assert len(set(tab.page.locator("#Trade-offs figcaption").all_inner_texts())) == 2

    one, other = sorted({job.device for job in merged_grid(store, []).jobs})
    assert {job.device for job in merged_grid(store, [], [one]).jobs} == {other}
    with pytest.raises(ExecubenchError, match="no device 'pixel'"):
        merged_grid(store, [], ["pixel"])


def test_a_campaigns_pages_are_the_same_from_several_processes(store, monkeypatch):
    campaign = Campaign(store, generations=10, samples_each=3, sample_files=1)
    for place in range(6):
        campaign.add_job(place)
    write_grid(grid := merged_grid(store, []), store)
    summary = rebuild(grid, store, None)
    monkeypatch.setattr("execubench.report.results.MAX_JOBS", 2)

    def pages(name):
        (folder := store.root / "results" / name).mkdir()
        write_report(folder, summary, grid, store, store.tables, {})
        return {file.name: file.read_bytes() for file in folder.rglob("*.html")}

    from_one = pages("one")
    monkeypatch.setattr("execubench.report.results.JOBS_FOR_A_POOL", 2)
    assert len(from_one) == 7
    assert pages("several") == from_one


def with_charts(page):
    """Open a page that has only the code of the charts."""
    page.set_content(
        f'<meta name="viewport" content="width=device-width"><style>{(PAGE / "style.css").read_text()}</style>'
        '<script id="data" type="application/json">{}</script>'
    )
    page.add_script_tag(content="\n".join((PAGE / f"{name}.js").read_text() for name in ("dom", "charts")))


def test_no_label_of_an_axis_is_cut_or_overprinted(phone_tab):
    page = phone_tab.page
    with_charts(page)
    rng = random.Random(0)
    charts = [
        ([{"x": rng.random() * 10**across, "y": base + rng.random() * 10**along} for _ in range(4)], {"zero": not base})
        for across, along, base in [(2, 4.2, 0), (7, 8, 0), (-8, -8, 0), (5, -5, 0.9999), (0, 0, 0)]
    ]
    for count, start in ((2, "nightly"), (3, "nightly"), (9, "nightly"), (30, "release-candidate-for-android")):
        names = [f"{start}-2027-01-{day:02}" for day in range(1, count + 1)]
        charts.append(([{"x": at, "y": 13_000} for at in range(count)], {"names": names}))
    page.evaluate(
        "(all) => all.map(([points, options]) => document.body.append(chart('T', 'x', [{points}], options)))", charts
    )
    for svg in page.locator("svg").all():
        frame = svg.bounding_box()
        texts = svg.locator("text")
        boxes = [each.bounding_box() for each in texts.all()]
        for axis in (":not([text-anchor=end][x])", "[text-anchor=end][x]"):
            labels = svg.locator(f"text{axis}").all_text_contents()
            assert len(set(labels)) == len(labels) > 1
        for start, size in (("x", "width"), ("y", "height")):
            assert all(
                frame[start] <= box[start] and box[start] + box[size] <= frame[start] + frame[size] for box in boxes
            )
        for one, other in combinations(boxes, 2):
            assert any(
                one[start] + one[size] <= other[start] or other[start] + other[size] <= one[start]
                for start, size in (("x", "width"), ("y", "height"))
            )


def test_a_tap_opens_its_own_point(phone_tab):
    page = phone_tab.page
    with_charts(page)
    page.evaluate(
        """document.body.append(chart("T", "x", [100, 102, 50].map((x) =>
            ({ name: `at ${x}`, points: [{ x, y: 1, onclick: () => (window.opened = x) }] }))))"""
    )
    for x in (100, 102, 50):
        box = page.locator(f"[data-name='at {x}'] .point circle").bounding_box()
        page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        assert page.evaluate("window.opened") == x


def test_the_page_and_the_terminal_write_a_figure_alike(tab):
    with_charts(tab.page)
    rng = random.Random(0)
    units = ("ms", "nats", "share", "cosine", "difference", "tokens")
    cases = [(rng.uniform(-1, 1) * 10.0 ** rng.randint(-12, 7), unit) for unit in units for _ in range(200)]
    cases += [(1.1e-08, "nats"), (1979.0, "ratio"), (0, "nats"), (99.96, "ms")]
    assert tab.page.evaluate("(all) => all.map((each) => short(...each))", cases) == [number(*each) for each in cases]


def test_the_passage_that_strays_most_comes_first_with_its_text(store, tmp_path, tab):
    copy_of_tiny(tmp_path, "other", with_other_weights)
    results = results_of(store, {"model": str(tmp_path / "other.pte"), "reference": str(TINY)}, ["fidelity"])
    page = tab.page
    page.goto((results / "report.html").as_uri())
    worst = page.locator("[id='Worst rows']")
    expect(worst).to_contain_text("predicted by tiny")
    row = worst.locator("li").first.inner_text().partition(",")[0]
    worst.get_by_role("link").click()
    first = page.locator("#job details").first
    expect(first).to_contain_text(row)
    first.locator("summary").click()
    expect(first).to_contain_text("The end of the prompt")
    assert " of 32" not in first.inner_text().partition("perplexity: ")[2].partition(";")[0]


def test_limits_are_stated_and_drawn_and_the_frontier_keeps_to_them(store, tmp_path, tab):
    models = [str(copy(tmp_path / name, at)) for at, name in enumerate("ab")]
    results = results_of(store, models[0], models=models, limits={"max_memory_mib": 1})
    tab.page.goto((results / "report.html").as_uri())
    expect(tab.page.locator("#Ranking")).to_contain_text("Limits: peak memory at most 1 MiB.")
    assert tab.page.locator("#Trade-offs .limit").count() == 1
    expect(tab.page.locator("#Trade-offs")).to_contain_text("is better at both: none.")

    results = results_of(store, models[0], ["smoke"], models=models, limits={"min_score": "80%"})
    tab.page.goto((results / "report.html").as_uri())
    height = float(tab.page.locator("#Trade-offs .limit").get_attribute("y1"))
    assert height in [float(each.get_attribute("y1")) for each in tab.page.locator("#Trade-offs .grid").all()]


def test_a_profile_fits_a_phone_is_filtered_and_leads_to_its_trace(store, cli, phone_tab):
    models = [str(PROGRAMS / "convolution.pte"), str(PROGRAMS / "classifier.pte")]
    results = results_of(store, models[0], [{"name": "tensor", "rows": 1, "profile": True}], models=models)
    page = phone_tab.page
    page.goto((results / "report.html").as_uri())
    section = page.locator("[id='Profiles and comparisons']")
    assert section.locator(".scroll").evaluate_all("(all) => all.every((each) => each.scrollWidth <= each.clientWidth)")
    assert section.locator("h3").count() == 2
    page.get_by_label("Filter").fill("classifier")
    assert section.locator("h3").count() == 1

    name, _, ms, share = section.locator("tr").nth(1).locator("td").all_text_contents()
    section.locator(".number").nth(1).click()
    dialog = page.get_by_role("dialog")
    expect(dialog.locator("h2")).to_have_text(f"{name}: {ms} ms, {share}")
    trace = results / dialog.get_by_role("link", name="etdump").get_attribute("href")
    expect(dialog).to_contain_text(sha256_file(trace))
    _, *command = dialog.locator(".command").text_content().split()
    assert name in cli(*command[:-1], results / command[-1]).stdout


def test_each_outputs_figures_are_in_view_on_a_phone(store, phone_tab):
    model = str(PROGRAMS / "classifier.pte")
    results = results_of(store, {"model": model, "reference": model}, ["fidelity"])
    phone_tab.page.goto((results / "report.html").as_uri())
    cosine = phone_tab.page.locator("[id='Profiles and comparisons'] td[data-label=cosine]")
    expect(cosine).to_contain_text("1.000000")
    assert cosine.bounding_box()["x"] + cosine.bounding_box()["width"] <= 390


def test_a_comparison_shows_the_replies_that_differ_side_by_side(cli, phone_tab):
    copy_of_tiny(cli.folder, "other", with_other_weights)
    found = cli.json("compare", "run", "--a", TINY, "--b", "other.pte", "--looks", 4, "--threads", 1, code=3)
    page = phone_tab.page
    page.goto((cli.folder / found["results"] / "report.html").as_uri())
    a, b = page.locator(".pair").first.locator("pre").all()
    assert a.text_content() != b.text_content()
    assert a.bounding_box()["y"] == b.bounding_box()["y"]
    expect(page.locator(".verdicts")).to_contain_text("10%, and at least 2 MiB")
    assert page.locator(".verdicts td").evaluate_all(
        "(all) => all.every((td) => td.getBoundingClientRect().right <= 390)"
    )


def test_a_run_that_measures_nothing_fails(store):
    error = outcome_of_run(store, PROGRAMS / "convolution.pte", ["smoke"]).error()
    assert (error.exit_code, str(error)[:21]) == (1, "Nothing was measured.")
    assert "--workload tensor" in str(error)


def test_only_the_instruction_that_was_missed_is_named():
    kind = "length_constraints:number_sentences"
    asked = [
        {"id": kind, "kwargs": {"relation": relation, "num_sentences": count}}
        for relation, count in (("at least", 40), ("less than", 61))
    ]
    detail = Followed([kind, kind], *[[False, True]] * 3).detail()
    assert what_was_missed(asked, detail) == "The reply does not have at least 40 sentences."
