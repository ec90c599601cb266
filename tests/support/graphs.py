"""Small seeded graphs that both numpy and PyTorch can compute. As a script, it exports them: FOLDER COUNT."""

import sys
from pathlib import Path

import numpy as np

CLASSES = 6
WIDTH = 5
MAX_BATCH = 4
FURTHER_OUTPUTS = ("labels", "signs", "half", "input", "kept")


class Graph:
    """A layer, and outputs that follow from it. Its reference has slightly other weights."""

    def __init__(self, seed, is_reference=False):
        random = np.random.RandomState(seed)
        self.changes_input, self.has_state, self.is_dynamic = (bool(seed >> bit & 1) for bit in range(3))
        self.outputs = ["scores", *map(str, random.choice(FURTHER_OUTPUTS, random.randint(1, 5), replace=False))]
        weights = random.standard_normal((WIDTH, CLASSES))
        self.weights = np.float32(weights + is_reference * 0.3 * random.standard_normal(weights.shape))

    def in_numpy(self, x):
        """Return the outputs from a fresh state, with None for an input that comes back unchanged."""
        x = x - np.float32(0.5) if self.changes_input else x
        scores = x @ self.weights
        if self.has_state:
            scores = scores + scores.sum(0)
        outputs = {"scores": scores, "labels": scores.argmax(1), "signs": scores > 0, "half": np.float16(scores)}
        outputs |= {"input": x if self.changes_input else None, "kept": scores.ravel()[scores.ravel() > 0]}
        return [outputs[name] for name in self.outputs]

    def exported(self):
        import torch

        graph = self

        class Module(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.weights = torch.nn.Parameter(torch.from_numpy(graph.weights))
                self.register_buffer("state", torch.zeros(CLASSES))

            def forward(self, x):
                if graph.changes_input:
                    x -= 0.5
                scores = x @ self.weights
                if graph.has_state:
                    self.state.add_(scores.sum(0))
                    scores = scores + self.state
                makers = {
                    "scores": lambda: scores,
                    "labels": lambda: scores.argmax(1),
                    "signs": lambda: scores > 0,
                    "half": scores.half,
                    "input": lambda: x,
                    "kept": lambda: scores.masked_select(scores > 0),
                }
                return tuple(makers[name]() for name in graph.outputs)

        dynamic = ({0: torch.export.Dim("batch", max=MAX_BATCH)},) if self.is_dynamic else None
        example = torch.zeros(2 if self.is_dynamic else 1, WIDTH)
        with torch.no_grad():
            return torch.export.export(Module().eval(), (example,), dynamic_shapes=dynamic)


def main(folder, count):
    import torch
    from executorch.exir import EdgeCompileConfig, to_edge

    for seed in range(count):
        torch.export.save(Graph(seed, is_reference=True).exported(), folder / f"reference{seed}.pt2")
        for name in ("model", "reference"):
            config = EdgeCompileConfig(_check_ir_validity=False)
            edge = to_edge(Graph(seed, name == "reference").exported(), compile_config=config)
            (folder / f"{name}{seed}.pte").write_bytes(edge.to_executorch().buffer)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
