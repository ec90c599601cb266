"""The real files on which the prediction is checked. Each is made once, in the cache."""

import shutil
import subprocess
from pathlib import Path

from huggingface_hub import snapshot_download

from execubench.common.child import describe_exit
from execubench.common.files import exclusive
from execubench.common.locations import cache_dir
from execubench.environments import ensure_runtime, exporters_environment
from execubench.errors import ExecubenchError
from execubench.hub.files import HubFile, fetch
from execubench.models.export import ensure_export
from execubench.schemas.export_report import Recipe

EXPORT_TIMEOUT_S = 7200
CHECKPOINT_FILES = ["*.json", "merges.txt", "model.safetensors"]
SMOL_135M = HubFile("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac", "")
SMOL_360M = HubFile("HuggingFaceTB/SmolLM2-360M-Instruct", "a10cc1512eabd3dde888204e902eca88bddb4951", "")
RESNET_18 = HubFile("microsoft/resnet-18", "65a5785d9156231087c481e0c7dd33a5ff6f7e3e", "")
RESNET_50 = HubFile("microsoft/resnet-50", "34c2154c194f829b11125337b98c8f5f9965ff19", "")
WHISPER = HubFile("openai/whisper-tiny", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af", "")
MINI_LM = HubFile("sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41", "")


def compact(source: HubFile, quantization: str, window: int) -> Path:
    return ensure_export(str(source), Recipe.model_validate({"quantization": quantization, "window": window}))


def by_export_llm() -> Path:
    pte = _exported("export_llm", SMOL_135M, "SmolLM2-135M-Instruct-fp32-export_llm-2k")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(fetch(SMOL_135M.sibling(name)), pte.with_name(name))
    return pte


def smol_by_optimum() -> Path:
    flags = "--use_custom_sdpa --use_custom_kv_cache --qlinear 8da4w --qembedding 8w --max_seq_len 1024"
    pte = _by_optimum(SMOL_135M, "SmolLM2-135M-Instruct-8da4w-optimum-1k", "text-generation", *flags.split())
    shutil.copyfile(fetch(SMOL_135M.sibling("tokenizer.json")), pte.with_name("tokenizer.json"))
    return pte


def whisper() -> Path:
    return _by_optimum(WHISPER, "whisper-tiny-fp32-optimum", "automatic-speech-recognition")


def _by_optimum(source: HubFile, name: str, task: str, *flags: str) -> Path:
    pte = cache_dir("benchmarks", name) / f"{name}.pte"
    with exclusive(pte.with_suffix(".lock"), f"exporting {name}", EXPORT_TIMEOUT_S):
        if not pte.exists():
            program = exporters_environment().python.with_name("optimum-cli")
            command = [str(program), "export", "executorch", "--task", task, "--recipe", "xnnpack"]
            command += ["--model", str(checkpoint_of(source))]
            subprocess.run([*command, *flags, "--output_dir", str(pte.parent)], check=True, timeout=EXPORT_TIMEOUT_S)
            pte.with_name("model.pte").replace(pte)
    return pte


def checkpoint_of(source: HubFile) -> Path:
    """Download a checkpoint at its pinned revision, and return its folder."""
    return Path(snapshot_download(source.repo, revision=source.revision, allow_patterns=CHECKPOINT_FILES))


def resnet_50() -> Path:
    return _exported("resnet", RESNET_50, "ResNet-50-fp32")


def resnet_18() -> Path:
    return _exported("resnet", RESNET_18, "ResNet-18-fp32")


def run_in_runtime(module: str, *arguments: str | Path, timeout_s: float) -> str:
    """Run a module of this folder in a fresh process of the default ExecuTorch environment, and return its output."""
    command: list[str | Path] = [ensure_runtime().python, "-E", "-m", f"benchmarks.{module}", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=timeout_s)
    if done.returncode:
        raise ExecubenchError(f"{module} {describe_exit(done.returncode)}. Its log ends:\n{done.stderr[-2000:]}")
    return done.stdout


def _exported(kind: str, source: HubFile, name: str) -> Path:
    pte = cache_dir("benchmarks", name) / f"{name}.pte"
    with exclusive(pte.with_suffix(".lock"), f"exporting {name}", EXPORT_TIMEOUT_S):
        if not pte.exists():
            fetch(source.sibling("config.json"))
            checkpoint = fetch(source.sibling("model.safetensors")).parent
            run_in_runtime("memory_exports", kind, checkpoint, pte, timeout_s=EXPORT_TIMEOUT_S)
    return pte


def convolutions(layers: int) -> Path:
    pte = cache_dir("benchmarks") / f"convolutions-{layers}.pte"
    if not pte.exists():
        run_in_runtime("tensor_exports", str(layers), pte, timeout_s=EXPORT_TIMEOUT_S)
    return pte
