"""`cat` of any file that is written for people must not run an escape sequence."""

import re

import pytest

from execubench.publish.build import build_publication
from execubench.report.overview import markdown
from execubench.verification.results import read_results
from tests.support.records import reported
from tests.support.scripted_engine import planned, scripted_job


@pytest.mark.parametrize("control", ["\x1b[2J", "\x1b]0;title\x07", "\x9b2J", "\u202e"])
def test_a_control_character_in_a_name_or_a_category_is_spelt_out(store, tmp_path, control):
    (tmp_path / "own.csv").write_text(f"prompt,answer,category\nOne?,1,a{control}b\nTwo?,2,c\n", encoding="utf-8")
    job = scripted_job(planned(str(tmp_path / "own.csv")), lambda ask: "1", store.raw("a"), name=f"tiny{control}x")
    store.seal(job.folder)
    results = reported(store).parent
    build_publication(results, tmp_path / "out", None)
    files = [
        file
        for folder in (results, tmp_path / "out")
        for file in folder.iterdir()
        if file.suffix in (".csv", ".md", ".html") and file.name != "index.html"
    ]
    texts = {str(file.relative_to(tmp_path)): file.read_text("utf-8") for file in files} | {
        "artifact": markdown(read_results(results))
    }
    assert len(texts) == 7
    assert [name for name, text in texts.items() if re.search("[\x07\x1b\x9b\u202e]", text)] == []
    assert all(re.search(r"tiny\\+(x1b|x9b|u202e)", text) for text in texts.values())
