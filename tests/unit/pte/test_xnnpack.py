"""XNNPACK's memory, against what the library of ExecuTorch 1.5.1 allocated for the same files."""

import random
from dataclasses import replace

import pytest

from benchmarks.memory_prediction import tensor_growth
from execubench.common.files import MIB
from execubench.pte import xnnpack
from execubench.pte.memory import predict_peak
from execubench.pte.program import read_program
from execubench.pte.xnnpack import Node, Tensor

ADD = 1
SIGMOID = 4
TRANSPOSE = 5
# In MiB: the workspace that XNNPACK asked malloc for, and the runner's growth.
MEASURED = {"seg_head_1024": (32, 280.9), "skips_512": (144, 151.0), "layers": (40, 174.1), "any_size": (44, 145.4)}


@pytest.mark.parametrize("name", MEASURED)
def test_the_prediction_is_what_was_measured(cases, name):
    workspace, growth = MEASURED[name]
    prediction = predict_peak(read_program(cases / f"memory/{name}.pte"))
    assert prediction.running["workspace"] == workspace * MIB
    assert prediction.peak_bytes / MIB == pytest.approx(growth, abs=1)
    assert prediction.terms["running"] == sum(prediction.running.values())


@pytest.mark.integration
@pytest.mark.parametrize("name", ["seg_head_1024", "skips_512", "layers"])
def test_the_prediction_is_what_the_runner_takes(cases, name):
    predicted, measured = tensor_growth(cases / f"memory/{name}.pte", None)
    assert predicted == pytest.approx(measured, rel=0.05)


def test_groups_with_few_channels_are_padded(cases):
    (graph,) = read_program(cases / "memory/layers.pte").graphs.values()
    depthwise_7x7 = 8 * 49 * 15
    others = 9 * 3 * 8 + 2 * 8 * 8 + 16 * 16 * 8 + 8 * 15
    assert graph.padding_bytes == 4 * (depthwise_7x7 + others)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(10, 0), (30, 0)], 40),
        ([(30, 0), (10, 0)], 30),
        ([(10, 0), (30, 0), (5, 7)], 33),
        ([(10, 0), (30, 0), (5, 50)], 30),
    ],
)
def test_a_workspace_that_grows_is_held_twice(cases, sizes, expected):
    program = read_program(cases / "memory/layers.pte")
    ((blob, graph),) = program.graphs.items()
    method = program.methods["forward"]
    graphs = {
        blob._replace(start=at): replace(graph, workspace_bytes=workspace, indirection_bytes=indirection)
        for at, (workspace, indirection) in enumerate(sizes)
    }
    method = replace(method, partitions=[replace(method.partitions[0], blob=each) for each in graphs])
    assert predict_peak(replace(program, graphs=graphs), methods=[method]).running["workspace"] == expected


def workspace(*nodes):
    """Each node is a kind and its inputs, and gives the next tensor. All take 100 bytes, and the ends are external."""
    tensors = {at: Tensor((100,), 1, 0 < at < len(nodes)) for at in range(len(nodes) + 1)}
    graph = [Node(kind, tuple(inputs), at + 1, None) for at, (kind, *inputs) in enumerate(nodes)]
    return xnnpack.workspace_bytes(graph, tensors)


def test_an_elementwise_node_writes_over_an_input_that_nothing_else_reads():
    assert workspace((TRANSPOSE, 0), (TRANSPOSE, 1), (TRANSPOSE, 2)) == 200
    assert workspace((TRANSPOSE, 0), (SIGMOID, 1), (TRANSPOSE, 2)) == 100
    assert workspace((TRANSPOSE, 0), (SIGMOID, 1), (ADD, 1, 2)) == 200
    assert workspace((TRANSPOSE, 0), (SIGMOID, 1), (ADD, 2, 2)) == 200
    assert workspace((TRANSPOSE, 0), (xnnpack.CLAMP, 1), (ADD, 2, 2)) == 100


@pytest.mark.parametrize("seed", range(20))
def test_the_workspace_holds_all_that_is_alive_at_any_node(seed):
    rng = random.Random(seed)
    count = rng.choice([5, 40, 2 * xnnpack.MAX_PLACED])
    tensors = {at: Tensor((rng.randrange(1000),), 4, at > 0) for at in range(count + 1)}
    nodes = [Node(32, (at, rng.randint(0, at)), at + 1, None) for at in range(count)]
    last_read = {each: at for at, node in enumerate(nodes) for each in (*node.inputs, node.output)}
    alive = [sum(tensors[each].bytes for each in range(1, at + 2) if last_read[each] >= at) for at in range(count)]
    assert max(alive) <= xnnpack.workspace_bytes(nodes, tensors) <= 2 * max(alive)
