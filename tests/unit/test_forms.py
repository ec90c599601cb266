from execubench.tasks.forms import in_the_forms_words


def test_a_message_stays_whole_and_names_the_forms_fields(monkeypatch):
    said = "Use --engine execuserve, or pass --max-device-minutes 12 or --debug."
    assert in_the_forms_words(said) == said
    monkeypatch.setenv("PREFECT__FLOW_RUN_ID", "1")
    assert in_the_forms_words(said) == (
        f'{said}\n\nFrom a form, --engine is the field "Engine", '
        'and --max-device-minutes is the field "Max Device Minutes".'
    )
