"""Keeps a job's profile in its raw folder, with all that reading it needs."""

from collections.abc import Sequence
from pathlib import Path

from execubench.engines.base import Execute
from execubench.pte.instructions import describe_instructions
from execubench.schemas.profile import ProfiledStage, ProfileRecord
from execubench.store.raw import ETDUMP, PROFILE
from execubench.store.records import write_record

Dump = tuple[ProfiledStage, bytes]


def stage_of(request: Execute) -> ProfiledStage:
    return ProfiledStage(name=request.method, file=ETDUMP, method=request.method, repetitions=request.executions)


def keep_profile(dumps: Sequence[Dump], pte: Path, raw_folder: Path) -> None:
    stages = [stage for stage, _ in dumps]
    for stage, data in dumps:
        (raw_folder / stage.file).write_bytes(data)
    instructions = describe_instructions(pte, {stage.method for stage in stages})
    write_record(raw_folder / PROFILE, ProfileRecord(stages=stages, instructions=instructions))
