"""Trained models that are no LLM, with real images and sentences for them. Each is made once, in the cache."""

import re
import shutil
from pathlib import Path

from execubench.common.files import exclusive
from execubench.common.locations import cache_dir, packaged
from execubench.devices.host import default_threads
from execubench.environments import ensure_runtime, main_index, run_uv
from execubench.hub.files import HubFile

from .models import EXPORT_TIMEOUT_S, MINI_LM, RESNET_18, checkpoint_of, run_in_runtime

DETR = HubFile("facebook/detr-resnet-50", "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b", "")
SOURCES = {
    "resnet18-fp32": RESNET_18,
    "resnet18-int8": RESNET_18,
    "minilm-fp32": MINI_LM,
    "minilm-int8": MINI_LM,
    "detr-fp32": DETR,
    "segmenter-int8": RESNET_18,
}
# The photographs are those that scikit-image ships. ExecuTorch's environment has no Pillow to read them with.
PACKAGES = ("scikit-image==0.26.0", "pillow==13.0.0")
PHOTOGRAPHS = (
    "astronaut.png",
    "brick.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "coins.png",
    "grass.png",
    "hubble_deep_field.jpg",
    "moon.png",
    "motorcycle_left.png",
    "retina.jpg",
    "rocket.jpg",
)


def exported(name: str) -> Path:
    """Return a model's .pte. The float32 program that it was made from lies beside it, as a .pt2."""
    pte = cache_dir("benchmarks", "real") / f"{name}.pte"
    with exclusive(pte.with_suffix(".lock"), f"exporting {name}", EXPORT_TIMEOUT_S):
        if not pte.exists():
            in_pytorch("export", name, pte, photographs())
    return pte


def in_pytorch(command: str, name: str, pte: Path, inputs: Path) -> str:
    checkpoint = checkpoint_of(SOURCES[name])
    threads = str(default_threads())  # As a reference has. The order of a sum depends on them.
    arguments = (_packages(), threads, command, name, checkpoint, pte, inputs)
    return run_in_runtime("real_exports", *arguments, timeout_s=EXPORT_TIMEOUT_S)


def photographs() -> Path:
    folder = cache_dir("benchmarks", "real", "photographs")
    for name in PHOTOGRAPHS:
        shutil.copyfile(_packages() / "skimage" / "data" / name, folder / name)
    return folder


def sentences() -> list[str]:
    """Return those of Newton's Opticks, as far as execubench ships it."""
    book = " ".join(packaged("data", "workloads", "opticks.txt").read_text(encoding="utf-8").split())
    return [each for each in re.split(r"(?<=[.?]) ", book) if 30 < len(each) < 400]


def _packages() -> Path:
    folder = cache_dir("benchmarks", "real") / "packages"
    if not (folder / "skimage").exists():
        python = str(ensure_runtime().python)
        run_uv("pip", "install", "--python", python, "--no-deps", "--target", str(folder), *PACKAGES, env=main_index())
    return folder
