"""Exports vision models with seeded weights: FOLDER NAME... Runs in the ExecuTorch environment.

A name reads FAMILY-PRECISION-HEIGHTxWIDTH. Memory does not depend on what a model has learnt, so none is trained.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


class UNet(nn.Module):  # type: ignore[misc]
    """Ronneberger et al. (2015), padded, at half the width."""

    def __init__(self) -> None:
        super().__init__()
        widths = [32, 64, 128, 256, 512]
        self.down = nn.ModuleList(map(self._block, [3, *widths], widths))
        self.up = nn.ModuleList(nn.ConvTranspose2d(width, width // 2, 2, 2) for width in widths[:0:-1])
        self.merge = nn.ModuleList(self._block(width, width // 2) for width in widths[:0:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(given: int, made: int) -> Any:
        return nn.Sequential(nn.Conv2d(given, made, 3, 1, 1), nn.ReLU(), nn.Conv2d(made, made, 3, 1, 1), nn.ReLU())

    def forward(self, image: Any) -> Any:
        skips = [self.down[0](image)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            features = merge(torch.cat([skips.pop(), up(features)], 1))
        return self.head(features)


class Edsr(nn.Module):  # type: ignore[misc]
    """The baseline of Lim et al. (2017), which doubles an image's size."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Conv2d(3, 64, 3, 1, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(64, 64, 3, 1, 1), nn.ReLU(), nn.Conv2d(64, 64, 3, 1, 1)) for _ in range(16)
        )
        self.last = nn.Conv2d(64, 64, 3, 1, 1)
        self.tail = nn.Sequential(nn.Conv2d(64, 256, 3, 1, 1), nn.PixelShuffle(2), nn.Conv2d(64, 3, 3, 1, 1))

    def forward(self, image: Any) -> Any:
        features = first = self.head(image)
        for block in self.blocks:
            features = features + block(features)
        return self.tail(first + self.last(features))


class Published(nn.Module):  # type: ignore[misc]
    """A model of transformers, with only the outputs that an app would take."""

    def __init__(self, name: str, outputs: str = "logits", **settings: Any) -> None:
        super().__init__()
        architecture = getattr(transformers, name)
        self.model = architecture(architecture.config_class(**settings))
        self.outputs = outputs.split()

    def forward(self, image: Any) -> Any:
        found = self.model(pixel_values=image)
        return tuple(found[name] for name in self.outputs)


YOLOS_TINY: dict[str, Any] = {
    "hidden_size": 192,
    "num_attention_heads": 3,
    "intermediate_size": 768,
    "use_mid_position_embeddings": False,
}
EFFICIENTNET_B2: dict[str, Any] = {
    "width_coefficient": 1.1,
    "depth_coefficient": 1.2,
    "hidden_dim": 1408,
    "depthwise_padding": [5, 8, 16],
}
FAMILIES: dict[str, Callable[[], Any]] = {
    "mobilenet_v2": lambda: Published("MobileNetV2ForImageClassification", num_labels=1001),
    "deeplab_v3": lambda: Published("MobileNetV2ForSemanticSegmentation", num_labels=21, output_stride=8),
    "unet": UNet,
    "segformer_b0": lambda: Published("SegformerForSemanticSegmentation", num_labels=150),
    "yolos_tiny": lambda: Published("YolosForObjectDetection", "logits pred_boxes", num_labels=91, **YOLOS_TINY),
    "convnext_tiny": lambda: Published("ConvNextForImageClassification", num_labels=1000),
    "efficientnet_b2": lambda: Published("EfficientNetForImageClassification", num_labels=1000, **EFFICIENTNET_B2),
    "resnet_50": lambda: Published("ResNetForImageClassification", num_labels=1000),
    "edsr": Edsr,
    "mobilevit_deeplab": lambda: Published("MobileViTForSemanticSegmentation", num_labels=21, output_stride=16),
    "depth_anything_small": lambda: Published("DepthAnythingForDepthEstimation", "predicted_depth"),
    "textnet_base": lambda: Published("TextNetModel", "last_hidden_state"),
}


def seeded(family: str) -> Any:
    """Build a model whose weights all differ, as trained ones do. An export stores equal tensors once."""
    torch.manual_seed(0)
    model = FAMILIES[family]().eval()
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            weight += 0.01 * torch.rand_like(weight) * (1 if weight.dim() < 2 else torch.randn_like(weight))
    return model


def export(name: str, pte: Path) -> None:
    family, precision, size = name.split("-")
    image = (torch.randn(1, 3, *map(int, size.split("x"))),)
    program = torch.export.export(seeded(family), image)
    if precision == "int8":
        config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True)
        observed = prepare_pt2e(program.module(), xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
        observed(*image)
        program = torch.export.export(convert_pt2e(observed), image)
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
    pte.with_suffix(".part").write_bytes(lowered.buffer)
    pte.with_suffix(".part").replace(pte)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for each in sys.argv[2:]:
        export(each, Path(sys.argv[1], f"{each}.pte"))
