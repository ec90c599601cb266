"""The predicted peak beside the growth that a fresh process shows, on vision models at real resolutions. Linux only."""

from pathlib import Path

from execubench.common.files import MIB, exclusive
from execubench.common.locations import cache_dir

from .memory_prediction import tensor_growth
from .models import EXPORT_TIMEOUT_S, run_in_runtime

TARGET_SHARE = 0.1
# The formula was written with these at hand.
SEEN = (
    "mobilenet_v2-int8-224x224",
    "deeplab_v3-fp32-513x513",
    "unet-fp32-512x512",
    "segformer_b0-fp32-512x512",
    "yolos_tiny-fp32-512x864",
    "convnext_tiny-fp32-224x224",
)
# These were first exported once it was fixed. If it is ever fitted to one of them, move that one up.
HELD_OUT = (
    "efficientnet_b2-fp32-260x260",
    "resnet_50-int8-800x1088",
    "edsr-fp32-360x640",
    "mobilevit_deeplab-fp32-512x512",
    "depth_anything_small-fp32-518x518",
    "textnet_base-fp32-640x640",
)


def exported(names: tuple[str, ...]) -> list[Path]:
    """Return the files. Those that the cache lacks are exported in one process."""
    folder = cache_dir("benchmarks", "vision")
    with exclusive(folder / "export.lock", "exporting the vision models", EXPORT_TIMEOUT_S):
        if missing := [name for name in names if not (folder / f"{name}.pte").exists()]:
            run_in_runtime("vision_exports", folder, *missing, timeout_s=EXPORT_TIMEOUT_S)
    return [folder / f"{name}.pte" for name in names]


def _check(pte: Path, role: str) -> bool:
    predicted, measured = tensor_growth(pte, None)
    error = predicted / measured - 1
    print(
        f"  {pte.stem} ({role}): predicted {predicted / MIB:.1f} MiB, measured {measured / MIB:.1f}, "
        f"error {error:+.1%}; target {TARGET_SHARE:.0%}: {'met' if abs(error) <= TARGET_SHARE else 'MISSED'}",
        flush=True,
    )
    return abs(error) <= TARGET_SHARE


def main() -> bool:
    met = [_check(pte, role) for role, names in (("seen", SEEN), ("held out", HELD_OUT)) for pte in exported(names)]
    return all(met)
