"""Exports trained models with torch.export, torchao and XNNPACK, and measures them in a plain PyTorch loop.

It runs in the ExecuTorch environment, and uses nothing of execubench:
PACKAGES THREADS export|measure NAME CHECKPOINT PTE INPUTS
"""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

MEAN = torch.tensor([0.485, 0.456, 0.406], dtype=torch.float64)
STD = torch.tensor([0.229, 0.224, 0.225], dtype=torch.float64)
SIZES = {"resnet18": 224, "segmenter": 224, "detr": 320}
SEGMENTER_CLASSES = 21
MAX_TOKENS = 256
# From timm's names for a ResNet's weights to those of transformers.
RESNET_NAMES = (
    (r"^conv1", "embedder.embedder.convolution"),
    (r"^bn1", "embedder.embedder.normalization"),
    (r"^layer(\d)\.", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers."),
    (r"\.conv(\d)\.", lambda found: f".layer.{int(found[1]) - 1}.convolution."),
    (r"\.bn(\d)\.", lambda found: f".layer.{int(found[1]) - 1}.normalization."),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
)


class Classifier(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, checkpoint: Path) -> None:
        super().__init__()
        self.model = transformers.ResNetForImageClassification.from_pretrained(checkpoint)

    def forward(self, image: Any) -> Any:
        return self.model(image).logits


class Segmenter(Classifier):
    """ResNet-18 made fully convolutional: some of its classes are scored at every place, as in FCN-32s."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__(checkpoint)
        linear = self.model.classifier[-1]
        classes = torch.linspace(0, linear.out_features - 1, SEGMENTER_CLASSES).long()
        self.head = torch.nn.Conv2d(linear.in_features, SEGMENTER_CLASSES, 1)
        self.head.load_state_dict({"weight": linear.weight[classes, :, None, None], "bias": linear.bias[classes]})

    def forward(self, image: Any) -> Any:
        scores = self.head(self.model.resnet(image).last_hidden_state)
        scores = torch.nn.functional.interpolate(scores, image.shape[-2:], mode="bilinear")
        return scores, scores.argmax(1)


class Detector(torch.nn.Module):  # type: ignore[misc]
    """DETR, with transformers' own ResNet in place of timm's, which this environment lacks."""

    def __init__(self, checkpoint: Path) -> None:
        super().__init__()
        backbone = transformers.ResNetConfig(out_features=["stage4"])
        labels = len(json.loads((checkpoint / "config.json").read_text())["id2label"])
        config = transformers.DetrConfig(backbone_config=backbone, num_labels=labels)
        self.model = transformers.DetrForObjectDetection.from_pretrained(checkpoint, config=config)
        weights = {}
        for key, value in load_file(checkpoint / "model.safetensors").items():
            if (name := key.partition("conv_encoder.model.")[2]) and "num_batches" not in key:
                for pattern, replacement in RESNET_NAMES:
                    name = re.sub(pattern, replacement, name)
                weights[name] = value
        self.model.model.backbone.model.load_state_dict(weights)

    def forward(self, image: Any) -> Any:
        found = self.model(image)
        return {"logits": found.logits, "boxes": found.pred_boxes}


class Embedder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, checkpoint: Path) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(checkpoint)

    def forward(self, ids: Any, mask: Any) -> Any:
        states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        weights = mask[..., None].float()
        return torch.nn.functional.normalize((states * weights).sum(1) / weights.sum(1), dim=-1)


MODELS: dict[str, Any] = {"resnet18": Classifier, "segmenter": Segmenter, "detr": Detector, "minilm": Embedder}


def images(folder: Path, size: int) -> Iterator[tuple[Any, ...]]:
    from PIL import Image

    for file in sorted(folder.iterdir()):
        pixels = np.array(Image.open(file).convert("RGB").resize((size, size), Image.Resampling.BILINEAR))
        yield (((torch.from_numpy(pixels).double() / 255 - MEAN) / STD).float().permute(2, 0, 1)[None].contiguous(),)


def texts(folder: Path, checkpoint: Path) -> Iterator[tuple[Any, ...]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    for file in sorted(folder.iterdir()):
        encoded = tokenizer(file.read_text(), truncation=True, max_length=MAX_TOKENS, return_tensors="pt")
        yield encoded["input_ids"], encoded["attention_mask"]


def export(family: str, is_int8: bool, model: Any, pte: Path, folder: Path) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    dynamic = None
    if family in SIZES:
        examples = list(images(folder, SIZES[family]))[::2]
    else:
        examples = [(torch.arange(1000, 1016)[None], torch.ones(1, 16, dtype=torch.int64))]
        dynamic = ({1: torch.export.Dim("tokens", min=2, max=MAX_TOKENS)},) * 2
    program = torch.export.export(model, examples[0], dynamic_shapes=dynamic)
    torch.export.save(program, pte.with_suffix(".pt2"))
    if is_int8:
        quantizer = xnnpack_quantizer.XNNPACKQuantizer()
        if dynamic:  # Its pass over scalars would turn BERT's indices into floats.
            quantizer.transform_for_annotation = lambda model: model
        config = xnnpack_quantizer.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=bool(dynamic))
        observed = prepare_pt2e(program.module(), quantizer.set_global(config))
        for inputs in examples:
            observed(*inputs)
        program = torch.export.export(convert_pt2e(observed), examples[0], dynamic_shapes=dynamic)
    lowered = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
    pte.with_suffix(".part").write_bytes(lowered.buffer)
    pte.with_suffix(".part").replace(pte)


def measure(model: Any, pte: Path, rows: Iterator[tuple[Any, ...]]) -> dict[str, dict[str, float]]:
    """Return each output's figures: ExecuTorch's Python runtime against eager PyTorch."""
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(pte)
    method = program.load_method("forward")
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for inputs in rows:
        expected = model(*inputs)
        if not isinstance(expected, dict):
            expected = {f"output{place}": each for place, each in enumerate(torch.utils._pytree.tree_leaves(expected))}
        for ours, (output, theirs) in zip(method.execute(inputs), expected.items(), strict=True):
            figures = found[output]
            if not theirs.is_floating_point():
                figures["pixel_agreement"].append((ours == theirs).double().mean().item())
                continue
            ours, theirs = ours.double(), theirs.double()
            figures["cosine"].append(torch.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0).item())
            figures["sqnr_db"].append(20 * torch.log10(theirs.norm() / (ours - theirs).norm()).item())
            figures["largest_difference"].append((ours - theirs).abs().max().item())
            if output != "boxes" and not isinstance(model, Embedder):
                name, axis = ("pixel_agreement", 1) if ours.dim() == 4 else ("top1_agreement", -1)
                figures[name].append((ours.argmax(axis) == theirs.argmax(axis)).double().mean().item())
    return {
        output: {name: (max if name == "largest_difference" else fmean)(values) for name, values in figures.items()}
        for output, figures in found.items()
    }


def main(packages: str, threads: str, command: str, name: str, *paths: str) -> None:
    sys.path.append(packages)
    checkpoint, pte, folder = map(Path, paths)
    torch.set_num_threads(int(threads))
    torch.set_grad_enabled(False)
    family, _, precision = name.partition("-")
    model = MODELS[family](checkpoint).eval()
    for weight in model.parameters():  # Those that are mapped from a file are not aligned, and are summed otherwise.
        weight.data = weight.data.clone()
    if command == "export":
        export(family, precision == "int8", model, pte, folder)
    else:
        rows = images(folder, SIZES[family]) if family in SIZES else texts(folder, checkpoint)
        print(json.dumps(measure(model, pte, rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
