"""What execubench and the exporter hand each other. Both environments import this module."""

from pathlib import Path

from pydantic import BaseModel

JOB_FILE = "job.json"
STAGES_FILE = "stages.txt"
OUTCOME_FILE = "outcome.json"
REFUSAL_FILE = "refusal.txt"


class ExportJob(BaseModel):
    checkpoint: Path
    """A folder with a clean config.json, tokenizer.json and safetensors weights."""
    pte: Path
    window: int
    prefill_chunk: int
    quantization: str
    bos_id: int
    eos_ids: list[int]


class Figures(BaseModel):
    top1: float
    mean_kl: float
    mean_cosine: float
    max_abs_diff: float


class ExportResult(BaseModel):
    versions: dict[str, str]
    metadata: dict[str, bool | int | list[int]]
    positions: int
    tokens: int
    source: Figures
    rounded_source: Figures | None
