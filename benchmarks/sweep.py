"""ExecuTorch 1.5.1 against 1.6.0 on one thread, over ResNet-18, all-MiniLM-L6-v2 and the default model."""

import subprocess
import sys

from .models import embedder, resnet_18

ARMS = ["--a", "1.5.1", "--b", "1.6.0", "--threads", "1"]


def main() -> bool:
    """It has no target: any verdict will do, as long as every model gets one that verifies."""
    models = [word for model in (resnet_18(), embedder(), "default") for word in ("--model", str(model))]
    command = [sys.executable, "-m", "execubench"]
    compared = subprocess.run([*command, "compare", "run", *ARMS, *models], timeout=7200, check=False)
    return (
        compared.returncode != 1
        and subprocess.run([*command, "verify", "latest"], timeout=600, check=False).returncode == 0
    )
