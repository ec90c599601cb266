"""LLMs that see and hear, and those with several methods, on real runners."""

import base64
import shutil
from contextlib import contextmanager
from dataclasses import replace

import pytest

from execubench.devices.host import Host
from execubench.engines.client import ServerError
from execubench.engines.requests import Generate
from execubench.engines.server.decoder import Decoder, Sampling
from execubench.errors import ExecubenchError
from execubench.host import local_model
from execubench.models.chat_template import media_in
from execubench.models.resolve import resolve_model
from execubench.models.tensor_task import input_file
from execubench.plans.targets import host_engines
from execubench.publish.build import build_publication
from execubench.schemas.plan import ModelEntry, Plan
from tests.support import MEDIA, TINY, skip
from tests.support.local_runs import cells_of
from tests.support.media import FAMILIES, SMOLVLM, SPEED, VOXTRAL, expected, prepared, resolved
from tests.support.runner_forms import ANDROID_RUNTIME, why_missing

pytestmark = pytest.mark.integration
OF_TINY = {"tokenizer": str(TINY.with_name("tokenizer.json"))}


@pytest.fixture(params=["builtin", "python", "aar"])
def engine(request):
    if request.param != "aar":
        return {"engine": request.param}
    if reason := why_missing("aar"):
        skip(reason)
    return {"aar": str(ANDROID_RUNTIME)}


def resolve(name, **settings):
    return resolve_model(ModelEntry(model=str(MEDIA / f"{name}.pte"), **OF_TINY, **settings), None)


@contextmanager
def runner_of(model, settings, tmp_path):
    plan = Plan.model_validate({"models": "none", "workloads": "speed", **settings})
    chosen = host_engines(plan)[0].engine
    runtime = chosen.identity(1, plan.protocol)
    methods = model.files.llm.convention.methods
    with chosen.load(Host(), model.files, model.identity, runtime, tmp_path / "log", methods) as loaded:
        yield loaded.process.runner


def replies(model, runner, cases, chunk=None):
    """Yield each case's reply, with how much of its prompt came from the cache."""
    metadata = model.files.llm
    convention = replace(metadata.convention, chunk=chunk or metadata.convention.chunk)
    decoder = Decoder(runner, replace(metadata, convention=convention))
    decoder.learn_cache_rules(cases[0]["prompt"])
    row_token = model.tokenizer.token_id(model.files.processor.marks.row)
    for case in cases:
        media = media_in(prepared(case["messages"], model.files.processor))
        paths = {each["tensor"]["sha256"]: str(input_file(each["tensor"]["sha256"])) for each in media}
        prompt = decoder.with_media(case["prompt"], row_token, media, paths)
        cached = decoder.keep_prefix_of(prompt)
        batches = decoder.generate(prompt[cached:], len(case["reply"]), Sampling())
        yield [each.token for batch in batches for each in batch.sampled], cached


@pytest.mark.parametrize("family", FAMILIES)
def test_the_replies_are_those_of_transformers_or_of_the_files_own_methods(family, engine, tmp_path):
    """The cases: text, one picture, a second turn with another, the same question of another, and two at once."""
    model = resolved(family)
    cases = expected(family)["cases"]
    assert cases[1]["reply"] != cases[3]["reply"]
    with runner_of(model, engine, tmp_path) as runner:
        for chunk in (None, 3):
            found, cached = zip(*replies(model, runner, cases, chunk), strict=True)
            assert list(found) == [case["reply"] for case in cases]
    assert cached[2] >= len(cases[1]["prompt"]) or not model.files.llm.convention.can_rewind


def test_the_server_takes_inline_parts_and_fetches_no_address():
    def asking(part):
        return Generate(
            [{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}], 10, None, True, True
        )

    def picture(url):
        return {"type": "image_url", "image_url": {"url": url}}

    inline = {name: base64.b64encode((MEDIA / name).read_bytes()).decode() for name in ("wide.png", "short.flac")}
    clip = {"type": "input_audio", "input_audio": {"data": inline["short.flac"], "format": "flac"}}
    for file, part in ((VOXTRAL, clip), (SMOLVLM, picture(f"data:image/png;base64,{inline['wide.png']}"))):
        with local_model(ModelEntry(model=str(file)), None, 1) as local:
            first, again = (local.client.generate(asking(part), 60, lambda: 0) for _ in range(2))
            reply = local.model.tokenizer.decode(expected(file.parent)["cases"][1]["reply"])
            assert (first.reply, again.reply) == (reply, reply)
            assert ("encoder_ns" in first.engine_stats, "encoder_ns" in again.engine_stats) == (True, False)
            refused = {
                "fetches no address": picture(f"{local.client.url}/health"),
                "not in base64": picture("data:image/png;base64,%%%"),
                "The picture is no image": picture("data:image/png;base64,AAAA"),
                "no encoder for a clip": clip,
                "no such tensor": {"type": "image", "rows": 4, "tensor": {"shape": [1], "sha256": "0" * 64}},
            }
            for words, bad in refused.items() if file == SMOLVLM else ():
                with pytest.raises(ServerError, match=words):
                    local.client.pieces(asking(bad), 60)


def test_speed_splits_the_first_token_and_smoke_has_pictures(store):
    text, picture, *smoke = cells_of(store, SMOLVLM, [SPEED | {"rows": 1}, {"name": "smoke", "rows": 2}])
    first, encoder, prefill = (picture.metrics[name].best_value for name in ("ttft_ms", "encoder_ms", "prefill_ms"))
    assert first == pytest.approx(encoder + prefill)
    assert picture.metrics["prefill_tps"].best_value == pytest.approx(1000 * picture.shape.prompt_tokens / prefill)
    assert "encoder_ms" not in text.metrics
    assert [(each.bucket, each.state) for each in smoke] == [("all", "measured"), ("pictures", "measured")]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kind"), [("smolvlm", "picture"), ("gemma3", "picture"), ("voxtral", "clip")])
def test_fidelity_against_the_checkpoint_covers_media(family, kind, store):
    model = {"model": str(MEDIA / family / "model.pte"), "reference": str(MEDIA / family)}
    (cell,) = cells_of(store, model, ["fidelity"])
    assert cell.metrics["top1_agreement"].best_value == 1
    assert cell.metrics[f"kl_nats:{kind}"].best_value < 1e-5


def test_an_llm_that_hears_transcribes(store, tmp_path):
    (tmp_path / "clips").mkdir()
    for name in ("short", "long"):
        shutil.copy(MEDIA / f"{name}.flac", tmp_path / "clips")
        (tmp_path / f"clips/{name}.txt").write_text("two words")
    model = {"model": str(VOXTRAL), "reference": str(VOXTRAL)}
    (cell,) = cells_of(store, model, [{"name": "transcribe", "max_tokens": 4}], tmp_path / "clips")
    assert (cell.state, cell.rows_finished) == ("measured", 2)
    assert all(cell.metrics[name].best_value > 0 for name in ("wer", "encoder_ms", "decoder_ms", "real_time_factor"))


def test_the_report_shows_a_users_picture_and_publish_withholds_it(cli, tab):
    shutil.copy(MEDIA / "wide.png", cli.folder / "holiday.png")
    (cli.folder / "q.csv").write_text("image,prompt,answer\nholiday.png,What is this?,a giraffe\n")
    plan = (
        f"models: {SMOLVLM}\nworkloads: [{{name: q.csv, max_tokens: 4}}, {{name: speed, image: holiday.png, rows: 1}}]"
    )
    (cli.folder / "plan.yaml").write_text(plan)
    outcome = cli.json("run", "plan.yaml")
    results = cli.folder / outcome["results"]
    tab.page.goto(f"{(results / 'report.html').as_uri()}#job={outcome['jobs'][0]['job_id']}")
    tab.page.click("summary:has(.wrong)")
    tab.page.locator(".pictures img").wait_for()
    assert tab.page.eval_on_selector(".pictures img", "async (img) => (await img.decode(), img.naturalWidth)") == 101
    assert "[picture] What is this?" in tab.page.inner_text("body")
    assert tab.errors == []

    tensor = prepared([{"content": [{"path": "wide.png"}]}], resolved("smolvlm").files.processor)[0]["content"][0]
    secrets = [b"data:image/jpeg", tensor["tensor"]["sha256"].encode(), b"holiday"]

    def found_in(folder):
        files = [each.read_bytes() for each in folder.rglob("*") if each.is_file()]
        return [secret for secret in secrets if any(secret in each for each in files)]

    build_publication(results, cli.folder / "out", None)
    assert (found_in(results), found_in(cli.folder / "out")) == (secrets[:2], [])


def test_a_prompt_goes_through_prefill_and_a_step_through_decode(engine, tmp_path):
    model = resolve("two_stages")
    with runner_of(model, engine, tmp_path) as runner:
        decoder = Decoder(runner, model.files.llm)
        assert [round(max(decoder.logits_after(tokens, 0))) for tokens in ([5, 6], [5])] == [1, 11]
        decoder.clear()
        assert [each.token for each in decoder.generate_quietly(list(range(40)), 3, 60).sampled] == [40, 41, 42]


@pytest.mark.parametrize("name", ["builtin", "python"])
def test_two_methods_that_do_not_share_their_cache_are_refused(name):
    entry = ModelEntry(model=str(MEDIA / "two_caches.pte"), **OF_TINY)
    with (
        pytest.raises(ExecubenchError, match="`decode` does not see what `forward`"),
        local_model(entry, None, 1, engine=name),
    ):
        pass


def test_method_picks_one_of_several_llms_and_their_results_never_pool(store):
    with pytest.raises(ExecubenchError, match=r"base_forward, lora_forward\. Name one with --method"):
        resolve("lora").require_llm()
    entries = [
        {"model": str(MEDIA / "lora.pte"), "method": name, **OF_TINY} for name in ("base_forward", "lora_forward")
    ]
    cells = cells_of(store, entries[0], [SPEED], models=entries)
    assert [(each.model, each.state) for each in cells] == [(f"lora {e['method']}", "measured") for e in entries]
    assert len({store.raw_job(each.jobs[0]).requests[-1].reply for each in cells}) == 2
