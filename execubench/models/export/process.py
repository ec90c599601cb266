"""Runs the exporter in an ExecuTorch environment and relays its progress."""

import logging
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from execubench.common.child import child, describe_exit, log_tail
from execubench.errors import ExecubenchError
from execubench.models.export.checkpoint_config import NotExportableError
from execubench.models.export.job import JOB_FILE, OUTCOME_FILE, REFUSAL_FILE, STAGES_FILE, ExportJob, ExportResult

log = logging.getLogger(__name__)

EXPORT_TIMEOUT_S = 4 * 3600
HEARTBEAT_S = 30
POLL_S = 0.5


def run_exporter(python: Path, job: ExportJob, folder: Path, log_file: Path) -> ExportResult:
    """Run the exporter in its environment.

    ``folder`` is for the two processes' messages and the child's temporary files. The log stays after a failure.
    """
    (folder / JOB_FILE).write_bytes(job.model_dump_json().encode())
    (folder / STAGES_FILE).touch()
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "OMP_NUM_THREADS": "1", "TMPDIR": str(folder)}
    with (
        log_file.open("wb") as output,
        child(python, "execubench.isolated.exporter", [folder], env=env, stdout=output) as process,
    ):
        failure = _follow(process, folder / STAGES_FILE)
    if (folder / REFUSAL_FILE).exists():
        raise NotExportableError((folder / REFUSAL_FILE).read_bytes().decode())
    if failure:
        raise ExecubenchError(f"The exporter {failure}. Its log is {log_file}, and ends:\n{log_tail(log_file)}")
    log_file.unlink()
    return ExportResult.model_validate_json((folder / OUTCOME_FILE).read_bytes())


def _follow(process: subprocess.Popen[bytes], stages_file: Path) -> str | None:
    """Log each stage as it begins. Returns how the process failed, if it did."""
    started = last_line = time.monotonic()
    with stages_file.open() as stages:
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_S)
            now = time.monotonic()
            if now - started > EXPORT_TIMEOUT_S:
                return f"was stopped after {EXPORT_TIMEOUT_S // 3600} hours"
            for line in stages.read().splitlines() or (["Still working"] if now - last_line >= HEARTBEAT_S else []):
                log.info("  [%d:%02d] %s", *divmod(now - started, 60), line)
                last_line = now
    return describe_exit(process.returncode) if process.returncode else None
