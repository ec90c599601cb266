"""LLMs from other exporters, from their files to their text."""

import json
import shutil
from dataclasses import replace

import pytest

from execubench.engines.prompts import text_runner_refusal
from execubench.engines.requests import Generate
from execubench.engines.server.decoder import QUANTIZED_LIMIT, Decoder, check_calling, relative_difference
from execubench.errors import ExecubenchError
from execubench.host import local_model
from execubench.models.resolve import resolve_model
from execubench.pte.llm import is_llm, llm_metadata
from execubench.pte.method import Value
from execubench.pte.program import read_program
from execubench.schemas.plan import ModelEntry
from tests.support import EXPORTS, PROGRAMS, TINY
from tests.support.local_runs import cells_of

TOKENIZER = str(TINY.with_name("tokenizer.json"))
SPEED = {"name": "speed", "prompt_tokens": 24, "steps": 4, "rows": 1}


def with_tokenizer(pte):
    return {"model": str(pte), "tokenizer": TOKENIZER}


@pytest.mark.parametrize(
    ("pte", "window", "described"),
    [
        (TINY, 2048, "its own KV cache, a start position, chunks of up to 64"),
        (
            EXPORTS / "optimum-qwen2-default.pte",
            128,
            "its own KV cache, a position for each token, chunks of up to 127",
        ),
        (EXPORTS / "optimum-gemma3-default.pte", 16, "its own KV cache, a start position, chunks of exactly 1"),
        (EXPORTS / "export_llm-llama-no_cache.pte", 128, "no KV cache, no position, chunks of up to 127"),
        (PROGRAMS / "fixed_chunk.pte", 61, "its own KV cache, a start position, chunks of exactly 4"),
        (PROGRAMS / "selected_logits.pte", 64, "its own KV cache, a position for each token, chunks of up to 8"),
    ],
    ids=lambda each: getattr(each, "stem", ""),
)
def test_the_convention_is_read_from_the_file(pte, window, described):
    convention = llm_metadata(read_program(pte), pte.name).convention
    assert convention.window == window
    assert str(convention) == described


def test_a_ring_cache_is_never_wound_back_and_bounds_the_chunk():
    program = read_program(EXPORTS / "export_llm-qwen3_sliding-custom.pte")
    forward = program.methods["forward"]
    wide = replace(forward, inputs=[replace(forward.inputs[0], shape=(1, 31)), forward.inputs[1]])
    convention = llm_metadata(replace(program, methods={"forward": wide}), "m").convention
    assert convention.chunk == 16
    assert not convention.can_rewind


@pytest.mark.parametrize(
    ("metadata", "change", "named"),
    [
        ({"kv_cache_specs": [0]}, {}, "Core ML's static LLM export"),
        ({"get_n_caches": [2]}, {}, "off-graph cache"),
        ({}, {"name": "text_decoder"}, "a `text_decoder` and no `token_embedding`"),
        ({}, {"name": "decode"}, "no `forward`, only decode"),
        ({}, {"inputs": [Value("tensor", "int64", (1, 8))]}, "takes no position"),
        (
            {},
            {"inputs": [Value("tensor", "int64", (1, 8)), Value("tensor", "int64", (1,))]},
            "only the last one's logits",
        ),
        ({}, {"inputs": [Value("tensor", "int64", (1, 1)), Value("int")]}, r"takes \(int64\[1, 1\], int\)"),
        ({}, {"inputs": [Value("tensor", "int64", (1, 1))] * 3}, "`forward` takes"),
    ],
)
def test_a_convention_that_is_not_known_is_refused_by_name(metadata, change, named):
    program = read_program(TINY)
    method = replace(program.methods["forward"], **change)
    changed = replace(
        program, methods={method.name: method}, metadata=program.metadata | metadata | {"use_kv_cache": [True]}
    )
    with pytest.raises(ExecubenchError, match=f"can't generate text with m: it is .*{named}.*--workload tensor"):
        llm_metadata(changed, "m")


def test_a_model_with_an_encoder_is_no_llm_whatever_its_metadata_says():
    program = read_program(TINY)
    forward = program.methods["forward"]
    assert is_llm(program)
    assert not is_llm(replace(program, methods={"encoder": forward, "text_decoder": forward}))


@pytest.mark.integration
def test_a_model_that_is_called_wrongly_measures_nothing(store):
    (cell,) = cells_of(store, with_tokenizer(PROGRAMS / "one_position.pte"), [SPEED])
    assert cell.state == "failed"
    assert "one_position.pte is being called wrongly" in cell.reason
    assert "tokenizer" not in cell.reason


@pytest.mark.integration
@pytest.mark.parametrize("name", ["optimum-gemma3-custom", "optimum-llama-8da4w"])
def test_the_check_sees_one_position_given_for_many(name):
    pte = EXPORTS / f"{name}.pte"
    with local_model(ModelEntry(**with_tokenizer(pte)), None, threads=1) as model:
        metadata = llm_metadata(read_program(pte), name)
        wrong = replace(metadata, convention=replace(metadata.convention, positions="start"))
        with pytest.raises(ExecubenchError, match="called wrongly"):
            check_calling(Decoder(model.process.runner, wrong), range(10, 40), name)


def test_a_shift_of_all_logits_and_tokens_that_are_ruled_out_are_no_difference():
    never = float("-inf")
    assert relative_difference([1, 2, 3, never], [11, 12, 13, never]) == 0
    assert relative_difference([1, 2, 3], [3, 2, 1]) > QUANTIZED_LIMIT


@pytest.mark.integration
def test_a_model_without_a_cache_is_labelled_and_not_left_to_executorchs_text_runner(store):
    entry = with_tokenizer(EXPORTS / "export_llm-llama-no_cache.pte")
    (cell,) = cells_of(store, entry, [SPEED])
    assert cell.state == "measured"
    assert "has no KV cache" in cell.caveats[0]
    assert "can't call a model with no KV cache" in text_runner_refusal(
        "llama_main", resolve_model(ModelEntry(**entry), None).files
    )


@pytest.mark.integration
@pytest.mark.parametrize("engine", ["builtin", "python"])
@pytest.mark.parametrize("folder", ["optimum_qwen3_custom", "optimum_qwen3_default"])
def test_optimums_qwen3_gives_transformers_text(cases, folder, engine):
    entry = ModelEntry(model=str(cases / "exports" / folder / "model.pte"))
    with local_model(entry, None, threads=1, engine=engine) as model:
        for case in json.loads((cases / "exports/source_qwen3/greedy.json").read_text()):
            exchange = model.client.generate(Generate(case["prompt"], len(case["ids"])), 60, lambda: 0)
            assert exchange.prompt_tokens == case["prompt_tokens"]
            assert exchange.reply == model.model.tokenizer.decode(case["ids"])


@pytest.mark.integration
@pytest.mark.parametrize(
    "file",
    ["export_llm_ptd/llama_ptd.pte", "export_llm_no_kv/llama_defaults.pte", "export_llm_no_kv/llama_nokv.pte"],
)
def test_export_llms_other_forms_run(cases, store, file):
    (cell,) = cells_of(store, cases / "exports" / file, [SPEED])
    assert cell.state == "measured", cell.reason
    assert bool(cell.caveats) == ("no_kv" in file)


@pytest.mark.integration
def test_a_ptd_may_be_named_in_the_plan_and_a_missing_one_is_named(cases, store, tmp_path):
    folder = cases / "exports/export_llm_ptd"
    entry = with_tokenizer(shutil.copy(folder / "llama_ptd.pte", tmp_path))
    assert "Put llama_ptd.ptd beside it" in cells_of(store, entry, [SPEED])[0].reason
    assert cells_of(store, entry | {"data": str(folder / "llama_ptd.ptd")}, [SPEED])[0].state == "measured"
