"""The exporter, on a small random checkpoint. Two real exports serve all the tests that need a file."""

import json
import os
import shutil
import struct
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from execubench.common.hashing import sha256_file
from execubench.common.locations import cache_dir
from execubench.environments import ensure_runtime
from execubench.errors import ExecubenchError
from execubench.models import checkpoint as checkpoints
from execubench.models import export
from execubench.models.checkpoint import find_source, read_checkpoint
from execubench.models.export import describe_file, ensure_export, export_to, judge, loss_warning, read_report
from execubench.models.export_job import ExportResult, Figures
from execubench.schemas.export_report import Recipe
from tests.support import ROOT

TINY = ROOT / "tests/fixtures/tiny_llm"
HUB_ADDRESS = f"hf://someone/Odd-1.5@{'a' * 40}"
EXPORT = [sys.executable, "-m", "execubench", "models", "export"]
RECIPE = Recipe(window=96, prefill_chunk=16)
VOCAB = 601
DIM = 72
MLP = 100
HEADS = 4
KV_HEADS = 2
HEAD_DIM = 12
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": VOCAB,
    "hidden_size": DIM,
    "intermediate_size": MLP,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "max_position_embeddings": 256,
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": False,
    "rope_theta": 500.0,
    "rope_scaling": {"rope_type": "llama3", **LLAMA3_ROPE},
    "bos_token_id": 1,
    "eos_token_id": 5,
}
LINEARS = {
    "self_attn.q_proj": (HEADS * HEAD_DIM, DIM),
    "self_attn.k_proj": (KV_HEADS * HEAD_DIM, DIM),
    "self_attn.v_proj": (KV_HEADS * HEAD_DIM, DIM),
    "self_attn.o_proj": (DIM, HEADS * HEAD_DIM),
    "mlp.gate_proj": (MLP, DIM),
    "mlp.up_proj": (MLP, DIM),
    "mlp.down_proj": (DIM, MLP),
}
# Measures one exported file against several checkpoints, as the exporter does against one.
MEASURE = """
import sys, torch
from pathlib import Path
from execubench.models import export_job as job
from execubench.isolated.exporter import source
from execubench.isolated.native import bindings
torch.set_grad_enabled(False)
pte, *folders = map(Path, sys.argv[1:])
for folder in folders:
    probe = source.plan_probe(job.ExportJob(
        checkpoint=folder, pte=pte, window=96, prefill_chunk=16, quantization="8da4w", bos_id=1, eos_ids=[2]))
    found, model = source.file_logits(bindings()._load_for_executorch(str(pte)), probe), source.load_source(folder)
    plain = source.compare(found, source.reference_logits(model, probe))
    source.round_weights(model, "8da4w")
    rounded = source.compare(found, source.reference_logits(model, probe))
    outcome = job.ExportResult(versions={}, metadata={}, positions=1, tokens=1, source=plain, rounded_source=rounded)
    (folder / "outcome.json").write_text(outcome.model_dump_json())
"""


def random_weights():
    random = np.random.default_rng(0)
    weights = {"model.embed_tokens.weight": random.normal(size=(VOCAB, DIM))}
    weights["lm_head.weight"] = random.normal(size=(VOCAB, DIM)) / DIM**0.5
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        weights[f"model.{name}.weight"] = random.uniform(0.5, 1.5, DIM)
    for name, shape in LINEARS.items():
        weights[f"model.layers.0.{name}.weight"] = random.normal(size=shape) * 1.5 / shape[1] ** 0.5
        weights[f"model.layers.0.{name}.bias"] = random.normal(size=shape[0]) * 0.3
    return weights


def write_safetensors(path, weights):
    header = {"__metadata__": {"format": "pt"}}
    data = b""
    for name, values in weights.items():
        raw = values.astype("<f2").tobytes()
        header[name] = {"dtype": "F16", "shape": values.shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_checkpoint(folder, weights=None, *, sharded=True, encoding="utf-8", **changes):
    folder.mkdir()
    weights = weights or random_weights()
    shards = {name: f"part-{n % 2}.safetensors" if sharded else "model.safetensors" for n, name in enumerate(weights)}
    for shard in set(shards.values()):
        write_safetensors(folder / shard, {name: weights[name] for name in weights if shards[name] == shard})
    documents = {
        "config.json": CONFIG | changes,
        "generation_config.json": {"eos_token_id": [0, 5]},
        "tokenizer_config.json": {"eos_token": {"content": "<|im_end|>"}, "chat_template": "{{ messages }}"},
        **({"model.safetensors.index.json": {"metadata": {}, "weight_map": shards}} if sharded else {}),
    }
    texts = {name: json.dumps(document, indent=1) for name, document in documents.items()}
    for name, text in {**texts, "tokenizer.json": (TINY / "tokenizer.json").read_text()}.items():
        (folder / name).write_text(text, encoding, newline="\n" if encoding == "utf-8" else "\r\n")
    return folder


def serve_as_hub(patch, folder):
    """Returns the list that the names of fetched files are added to."""
    fetched = []
    patch.setattr(checkpoints, "list_files", lambda _: [path.name for path in folder.iterdir()])
    patch.setattr(checkpoints, "fetch", lambda file: fetched.append(file.path) or folder / file.path)
    return fetched


def forbidden(*_):
    pytest.fail("This step should not have been needed")


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def leftovers(cache):
    return [path.name for path in (cache / "exports").iterdir() if path.is_dir()]


@pytest.fixture(scope="module")
def new_cache(tmp_path_factory):
    """Makes empty caches that share the built environments."""
    environments = ensure_runtime().python.parents[2]

    def make(patch):
        folder = tmp_path_factory.mktemp("cache")
        (folder / "environments").symlink_to(environments)
        patch.setenv("EXECUBENCH_CACHE", str(folder))
        return folder

    return make


@pytest.fixture
def cache(new_cache, monkeypatch):
    return new_cache(monkeypatch)


@pytest.fixture(scope="module")
def exported(new_cache, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        new_cache(patch)
        serve_as_hub(patch, write_checkpoint(tmp_path_factory.mktemp("hub") / "odd"))
        return ensure_export(HUB_ADDRESS, RECIPE)


@pytest.fixture
def cached(exported, cache, tmp_path, monkeypatch):
    """A copy of the export in this test's own cache. Its source is in ``tmp_path / "odd"``."""
    serve_as_hub(monkeypatch, write_checkpoint(tmp_path / "odd"))
    return shutil.copytree(exported.parent, cache_dir("exports") / exported.parent.name) / exported.name


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "qwen3"}, "'qwen3'.*only the Llama architecture"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "its own model code"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope scaling of type 'dynamic'"),
        ({"rope_scaling": None, "rope_parameters": {"rope_type": "yarn"}}, "rope scaling of type 'yarn'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "without a factor"),
        ({"partial_rotary_factor": 0.5}, "partial rotary"),
        ({"rope_interleaved": True}, "interleaved"),
        ({"sliding_window": 32}, "sliding-window"),
        ({"num_key_value_heads": 3}, "4 attention heads"),
        ({"hidden_size": "wide"}, "config.json, hidden_size"),
        ({"rope_theta": float("inf")}, "config.json, rope_theta"),
        ({"max_position_embeddings": 64}, "Pass --window 64 or less"),
    ],
)
def test_refuses_from_the_config_alone(changes, words, tmp_path, monkeypatch):
    monkeypatch.setenv("EXECUBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(export, "ensure_runtime", forbidden)
    fetched = serve_as_hub(monkeypatch, write_checkpoint(tmp_path / "odd", **changes))
    with pytest.raises(ExecubenchError, match=f"Can't export someone/Odd-1.5. .*{words}"):
        ensure_export(HUB_ADDRESS, RECIPE)
    assert fetched == ["config.json"]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"config.json": None}, "no config.json"),
        ({"config.json": "{"}, "not valid JSON"),
        ({"config.json": "[" * 100_000}, "not valid JSON"),
        ({"config.json": json.dumps(CONFIG | {"vocab_size": 100})}, "tokens and its model 100"),
        ({"tokenizer.json": None}, "no tokenizer.json"),
        ({"tokenizer.json": "{}"}, "tokenizer.json can't be read"),
        ({"part-1.safetensors": None}, "lists part-1.safetensors"),
        ({"model.safetensors.index.json": None, "pytorch_model.bin": ""}, "only in pickle files"),
    ],
)
def test_refuses_an_incomplete_folder(files, words, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "ensure_runtime", forbidden)
    folder = write_checkpoint(tmp_path / "odd")
    for name, text in files.items():
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    with pytest.raises(ExecubenchError, match=words):
        ensure_export(str(folder), RECIPE)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["./absent"], "There is no folder './absent'"),
        ([f"{HUB_ADDRESS}/model.safetensors"], "inside a repository"),
        ([".", "--window", "0"], "Change --window"),
        ([".", "--window", "64", "--prefill-chunk", "65"], "Change --prefill-chunk"),
    ],
)
def test_command_refuses_bad_arguments(arguments, words, tmp_path):
    done = subprocess.run([*EXPORT, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stdout == ""
    assert words in done.stderr


def test_a_folder_is_known_by_its_contents_however_they_were_saved(tmp_path):
    def digest(name, weights=None, **options):
        return read_checkpoint(find_source(str(write_checkpoint(tmp_path / name, weights, **options))), 96).digest()

    assert digest("clean") == digest("bom", encoding="utf-8-sig") == digest("wide", encoding="utf-16")
    assert digest("before") != digest("after", random_weights() | {"model.norm.weight": np.ones(DIM)})


@pytest.mark.slow
def test_exports_an_untied_sharded_checkpoint_with_biases_and_llama3_rope(exported):
    report = read_report(exported)
    assert exported.name == "Odd-1.5-8da4w-compact-96.pte"
    assert report.source.id == "someone/Odd-1.5"
    assert report.source.sha == "a" * 40
    assert [describe_file(exported.with_name(file.path)) for file in report.files] == report.files
    assert sha256_file(exported.with_name("tokenizer.json")) == sha256_file(TINY / "tokenizer.json")
    assert exported.with_name("chat_template.jinja").read_text() == "{{ messages }}"
    assert report.metadata.get_max_seq_len == 16
    assert report.metadata.get_max_context_len == 96
    assert report.metadata.get_eos_ids == [0, 2, 5]
    assert report.check.tokens == 96, "the check reaches the end of this window"
    assert report.check.rounded_source.mean_cosine > 0.999
    assert str(exported.parents[2]) not in report.model_dump_json()
    assert leftovers(exported.parents[2]) == [exported.parent.name]


@pytest.mark.slow
def test_command_exports_fp32_almost_exactly(cache, tmp_path):
    weights = {name: values for name, values in random_weights().items() if name != "lm_head.weight"}
    rope = {"rope_scaling": None, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 900.0}}
    write_checkpoint(tmp_path / "tied", weights, sharded=False, encoding="utf-8-sig", tie_word_embeddings=True, **rope)
    arguments = ["tied", "--out", "out", "--window", "64", "--quantization", "FP32", "--json"]
    done = subprocess.run([*EXPORT, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["pte"] == "out/tied-fp32-compact-64.pte"
    assert result["files"][0]["sha256"] == sha256_file(tmp_path / result["pte"])
    assert result["check"]["source"]["top1"] == 1
    assert result["check"]["source"]["max_abs_diff"] < 1e-3
    assert "Lowering to XNNPACK" in done.stderr


@pytest.mark.slow
def test_a_file_that_computes_another_model_fails_the_check_and_is_not_kept(exported, cache, tmp_path, monkeypatch):
    weights = random_weights()
    gate, up = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "up"))
    right, *wrong = folders = [
        write_checkpoint(tmp_path / "right"),
        write_checkpoint(tmp_path / "unscaled-rope", rope_scaling=None),
        write_checkpoint(tmp_path / "other-theta", rope_theta=10000.0),
        write_checkpoint(tmp_path / "swapped", weights | {gate: weights[up], up: weights[gate]}),
        write_checkpoint(tmp_path / "no-bias", {k: v * (not k.endswith("bias")) for k, v in weights.items()}),
    ]
    command = [ensure_runtime().python, "-c", MEASURE, exported, *folders]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, timeout=600)
    outcomes = {folder: ExportResult.model_validate_json((folder / "outcome.json").read_text()) for folder in folders}
    assert judge(outcomes[right], "8da4w").rounded_source.passed

    for folder in wrong:

        def exporter(_python, job, *_, outcome=outcomes[folder]):
            shutil.copyfile(exported, job.pte)
            return outcome

        monkeypatch.setattr(export, "run_exporter", exporter)
        with pytest.raises(ExecubenchError, match="logits are too far"):
            ensure_export(str(folder), RECIPE)
        assert leftovers(cache) == []


@pytest.mark.slow
def test_a_cache_hit_needs_no_request_and_no_process(cached, monkeypatch):
    monkeypatch.setattr(checkpoints, "list_files", forbidden)
    monkeypatch.setattr(checkpoints, "fetch", forbidden)
    monkeypatch.setattr(export, "ensure_runtime", forbidden)
    assert ensure_export(HUB_ADDRESS, RECIPE) == cached


@pytest.mark.slow
@pytest.mark.parametrize("change", ["*.pte", "tokenizer.json", "*.export-report.json", "recipe", "runtime"])
def test_a_damaged_or_different_export_is_no_hit(change, cached, monkeypatch):
    for path in cached.parent.glob(change):
        path.write_bytes(path.read_bytes()[::-1])
    made = []
    monkeypatch.setattr(export, "_export", lambda *arguments: made.append(arguments))
    recipe = Recipe(window=96, prefill_chunk=32) if change == "recipe" else RECIPE
    ensure_export(HUB_ADDRESS, recipe, "1.6.0" if change == "runtime" else None)
    assert len(made) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "Odd-1.5-8da4w-compact-96.pte"])
def test_out_never_replaces_a_different_file(name, cached, tmp_path):
    out = tmp_path / "out"
    assert export_to(out, HUB_ADDRESS, RECIPE) == export_to(out, HUB_ADDRESS, RECIPE) == out / cached.name
    assert sorted(path.name for path in out.iterdir()) == sorted(path.name for path in cached.parent.iterdir())
    (out / name).write_text("mine")
    with pytest.raises(ExecubenchError, match="another --out"):
        export_to(out, HUB_ADDRESS, RECIPE)
    assert (out / name).read_text() == "mine"


@pytest.mark.slow
def test_a_killed_export_leaves_no_process_and_the_next_one_clears_up(cache, tmp_path):
    weights = {name: values for name, values in random_weights().items() if name != "lm_head.weight"}
    folder = write_checkpoint(tmp_path / "headless", weights)
    deadline = time.monotonic() + 60
    with subprocess.Popen([*EXPORT, folder, "--window", "96", "--prefill-chunk", "16"]) as command:
        while not (children := psutil.Process(command.pid).children()) and time.monotonic() < deadline:
            time.sleep(0.05)
        command.kill()
    assert children
    while alive(children[0]):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert [name.endswith(".part") for name in leftovers(cache)] == [True]
    with pytest.raises(ExecubenchError, match=r"missing, such as lm_head\.weight"):
        ensure_export(str(folder), RECIPE)
    assert leftovers(cache) == []


def test_the_tiny_llm_matches_its_report():
    files = read_report(TINY / "tiny.pte").files
    assert [describe_file(TINY / file.path) for file in files] == files


@pytest.mark.parametrize(("kl", "warns"), [(0.10, True), (0.008, False)])
def test_an_export_that_passes_far_from_its_source_names_a_closer_recipe(kl, warns):
    figures = Figures(top1=0.9, mean_kl=kl, mean_cosine=0.95, max_abs_diff=9)
    result = ExportResult(versions={}, metadata={}, positions=1, tokens=1, source=figures, rounded_source=None)
    assert ("--quantization 8da8w" in (loss_warning(judge(result, "8da4w"), "8da4w") or "")) == warns
