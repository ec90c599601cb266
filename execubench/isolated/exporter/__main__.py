"""Runs the job in the folder that the only argument names, and writes the outcome beside it."""

import gc
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from execubench.errors import ExecubenchError
from execubench.isolated.exporter import graph, source
from execubench.isolated.native import bindings
from execubench.models.export_job import JOB_FILE, OUTCOME_FILE, REFUSAL_FILE, STAGES_FILE, ExportJob, ExportResult


def export(job: ExportJob, stage: Callable[[str], None]) -> ExportResult:
    stage("Running the source model")
    model = source.load_source(job.checkpoint)
    probe = source.plan_probe(job)
    expected = source.reference_logits(model, probe)
    rounded = {}
    expected_rounded = None
    if quantized := job.quantization != "fp32":
        stage("Quantizing the weights")
        rounded = source.round_weights(model, job.quantization)
        expected_rounded = source.reference_logits(model, probe)

    stage("Tracing the graph")
    metadata = _metadata(job, model.config)
    program = graph.trace(graph.CompactLlama(model, rounded, job.window), job.prefill_chunk)
    del model, rounded
    gc.collect()
    stage("Lowering to XNNPACK, the longest stage")
    program = graph.lower(program, metadata, quantized=quantized)
    stage("Writing the file")
    graph.write(program, job.pte)
    del program
    gc.collect()

    stage("Checking the file against the source model")
    module = bindings()._load_for_executorch(str(job.pte))
    found = source.file_logits(module, probe)
    constants = {name: module.run_method(name, []) for name in metadata}
    return ExportResult(
        versions={name: version(name) for name in ("executorch", "torch", "torchao", "transformers")},
        metadata={name: values if name == "get_eos_ids" else values[0] for name, values in constants.items()},
        positions=len(probe.calls),
        tokens=probe.tokens.shape[1],
        source=source.compare(found, expected),
        rounded_source=None if expected_rounded is None else source.compare(found, expected_rounded),
    )


def _metadata(job: ExportJob, config: Any) -> dict[str, object]:
    return {
        "get_max_seq_len": job.prefill_chunk,
        "get_max_context_len": job.window,
        "get_vocab_size": config.vocab_size,
        "get_n_layers": config.num_hidden_layers,
        "get_bos_id": job.bos_id,
        "get_eos_ids": job.eos_ids,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": True,
        "enable_dynamic_shape": True,
    }


def main(folder: Path) -> None:
    bindings()._unsafe_reset_threadpool(1)
    # Lowering makes millions of long-lived objects, which the collector would otherwise walk again and again.
    gc.freeze()
    gc.set_threshold(200_000, 50, 100)
    job = ExportJob.model_validate_json((folder / JOB_FILE).read_bytes())
    with (folder / STAGES_FILE).open("a") as stages, torch.no_grad():
        try:
            outcome = export(job, lambda name: print(name, file=stages, flush=True))
        except ExecubenchError as error:
            (folder / REFUSAL_FILE).write_text(str(error))
            raise
    (folder / OUTCOME_FILE).write_text(outcome.model_dump_json())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
