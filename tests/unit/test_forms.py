from pathlib import Path

import pytest

from execubench.errors import ExecubenchError
from execubench.store.opening import open_store
from execubench.tasks.forms import in_the_forms_words
from tests.support import ROOT


def test_a_message_stays_whole_and_names_the_forms_fields(monkeypatch):
    said = "Use --engine execuserve, or pass --max-device-minutes 12 or --debug."
    assert in_the_forms_words(said) == said
    monkeypatch.setenv("PREFECT__FLOW_RUN_ID", "1")
    assert in_the_forms_words(said) == (
        f'{said}\n\nFrom a form, --engine is the field "Engine", '
        'and --max-device-minutes is the field "Max Device Minutes".'
    )


@pytest.mark.parametrize("address", ["", " ", "execubench-store", "./store", "../store", "None"])
def test_a_store_that_a_worker_would_delete_is_refused(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT__FLOW_RUN_ID", "1")
    monkeypatch.setenv("EXECUBENCH_UI_FOLDER", str(tmp_path.parent))
    with pytest.raises(ExecubenchError, match="is relative" if address.strip() else "is empty"):
        open_store(address)
    assert open_store(tmp_path / "store").root == tmp_path / "store"
    assert open_store("~/store").root == Path.home() / "store"
    monkeypatch.setenv("EXECUBENCH_UI_FOLDER", str(tmp_path))
    assert open_store("store").root == tmp_path / "store"


def test_an_empty_store_is_not_taken_for_the_current_folder(plain_cli):
    assert "The store is empty" in plain_cli("history", "--store", "", code=1).stderr


def test_the_services_variables_have_a_place_for_the_hubs_token():
    assert "HF_TOKEN=" in (ROOT / "deployments/execubench.env").read_text().splitlines()
