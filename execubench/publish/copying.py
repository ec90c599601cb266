"""Copies results and their jobs into a public store.

A folder with nothing private is linked, file by file, under its own seal. Any other is written and sealed anew, under
another name, since a manifest's hashes would confirm a guess at what was replaced. Its results are then derived again.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from execubench import __version__
from execubench.analysis.parse import parse_job
from execubench.analysis.stages import make_tables, same
from execubench.analysis.summarise import summarise
from execubench.analysis.tables import BATCH_ROWS, CSV, PARQUET, read_columns, write_csv, write_parquet, write_table
from execubench.common.files import write_text
from execubench.common.hashing import sha256_text
from execubench.common.text import without_local_names
from execubench.compare.gates import with_gates
from execubench.compare.pages import store_comparison
from execubench.compare.rows import row_again
from execubench.errors import ExecubenchError
from execubench.harness.pairs import RECORD
from execubench.models.chat_template import media_in
from execubench.publish.layout import JOB_TABLES
from execubench.publish.withholding import Privacy, Quotes, Withholder, allowed, prompts_in
from execubench.report.results import pages_sha256, write_grid
from execubench.schemas.comparison import ComparisonResults, ComparisonRow
from execubench.schemas.grid import Grid
from execubench.schemas.job import JobRecord
from execubench.schemas.pairs import ComparisonRecord
from execubench.schemas.request import RequestRecord
from execubench.schemas.summary import Summary
from execubench.store.base import GRID, KEY_LENGTH, SUMMARY, Store
from execubench.store.raw import JOB, REQUESTS, SERVER_LOG, RawJob
from execubench.store.records import MANIFEST, each_line, file_names_in, read_record, seal, write_record
from execubench.verification.results import RECORDS
from execubench.workloads.base import GRADING_VERSION


@dataclass
class Copier:
    store: Store
    public: Store
    withholder: Withholder
    tables: Callable[[str], Path]
    """By job id. It has those of the store's jobs, and gets those of the public ones."""
    data_dir: Path | None
    sources: dict[Path, Path] = field(default_factory=dict)
    """The sealed file behind each public one that lies under its own seal."""
    withheld: list[str] = field(default_factory=list)
    """The public jobs whose prompts are withheld."""
    workloads: dict[str, Privacy] = field(default_factory=dict)

    def copy_run(self, results: Path, summary: Summary) -> Summary:
        grid = read_record(results / GRID, Grid)
        # An audit names the key of the work that it repeats, and a part that of its whole.
        order = {job.job_id: _order(RawJob(self.store.raw(job.job_id)).job) for job in grid.jobs}
        ids = {
            job.job_id: self._copy_job(RawJob(self.store.raw(job.job_id), job.thresholds))
            for job in sorted(grid.jobs, key=lambda job: order[job.job_id])
        }
        self.withheld = [ids[each.job_id] for each in summary.sources if ids[each.job_id] in self.withheld]
        public = self.withholder.public(grid, Privacy())
        jobs = [job.model_copy(update={"job_id": ids[job.job_id]}) for job in public.jobs]
        public = public.model_copy(update={"jobs": jobs})
        folder = self.public.results(grid.run_id)
        if public == grid:
            self._link_sealed(results, folder, RECORDS)
            return summary
        derived = summarise(public, self.public, {}, self.tables).model_copy(update={"pages_sha256": pages_sha256()})
        _require_same_figures(summary, derived)
        write_grid(public, self.public)
        write_record(folder / SUMMARY, derived)
        write_csv(folder / CSV, derived)
        write_parquet(folder / PARQUET, derived)
        seal(folder)
        return derived

    def copy_comparison(self, results: Path, stated: ComparisonResults) -> ComparisonResults:
        rows = [self._copy_row(row) for row in stated.models]
        public = self.withholder.public(stated, Privacy()).model_copy(update={"models": rows})
        if public == stated:
            self._link_sealed(results, self.public.results(stated.run_id), file_names_in(results))
            return stated
        rows = [row_again(stated, row, self.public, self.data_dir) for row in rows]
        today = {"execubench": __version__, "grading": GRADING_VERSION, "pages_sha256": pages_sha256()}
        public = with_gates(public.model_copy(update={**today, "models": rows}))
        store_comparison(public, self.public)
        return public

    def _copy_row(self, row: ComparisonRow) -> ComparisonRow:
        if not row.folder:  # Its reason is an error of the plan.
            return row.model_copy(update={"reason": self.withholder.withheld_message(str(row.reason))})
        withheld = self.withholder.withheld_message
        lacks = [each.model_copy(update={"reason": withheld(each.reason)}) for each in row.unplanned]
        return row.model_copy(update={"unplanned": lacks, "folder": self._copy_comparison_folder(row.folder)})

    def _copy_comparison_folder(self, private: str) -> str:
        """Return its public name."""
        source = self.store.folder(private)
        record = read_record(source / RECORD, ComparisonRecord)
        jobs = [(raw, self._public_job(raw)) for raw in map(RawJob, sorted(source.glob("*/")))]
        is_private = any(self.withholder.privacy_of(spec) for arm in record.spec.arms for spec in arm.jobs)
        public = self.withholder.public(record, Privacy(variables=is_private))
        if public == record and all(self._is_as_sealed(raw, job) for raw, job in jobs):
            self._link_sealed(source, self.public.folder(private), file_names_in(source))
            return private
        name = self._new_name(record.id, record.spec.replicate, public.spec.work_key())
        folder = self.public.folder(f"{source.parent.name}/{name}")
        folder.mkdir(parents=True, exist_ok=True)
        for raw, job in jobs:
            self._write_job(raw, job, folder / raw.folder.name)
        write_record(folder / RECORD, public.model_copy(update={"id": name}))
        seal(folder)
        return f"{source.parent.name}/{name}"

    def _copy_job(self, raw: RawJob) -> str:
        """Copy a job of a run, and return its public id."""
        job = self._public_job(raw)
        if self._is_as_sealed(raw, job):
            _write_scrubbed_log(raw.folder, self.public.raw(job.job_id))
            self._link_sealed(raw.folder, self.public.raw(job.job_id), file_names_in(raw.folder))
            return job.job_id
        job_id = self._new_name(job.job_id, job.spec.replicate, job.whole_key)
        public = RawJob(self.public.raw(job_id), raw.judged_by)
        privacy = replace(self._write_job(raw, job, public.folder), quotes=None)
        private_id = job.job_id
        del raw, job  # With those of the copy, a large job's rows would be in memory three times.
        if privacy.prompts:
            self.withheld.append(job_id)
            self._write_given_tables(self.tables(private_id), public, privacy)
        else:
            make_tables(public, self.tables(job_id), self.data_dir)
        return job_id

    def _public_job(self, raw: RawJob) -> JobRecord:
        privacy = self.withholder.privacy_of(raw.job.spec)
        self.workloads[raw.job.spec.workloads[0].name] = privacy
        job = self.withholder.public(raw.job, privacy)
        key = job.spec.work_key()
        self.withholder.work_keys[raw.job.cache_key.rpartition("-r")[0]] = key
        return job.model_copy(update={"cache_key": f"{key}-r{job.spec.replicate}"})

    def _is_as_sealed(self, raw: RawJob, public: JobRecord) -> bool:
        is_listed = all(map(_may_leave, file_names_in(raw.folder)))
        return is_listed and public == raw.job and not self.withholder.privacy_of(raw.job.spec)

    def _new_name(self, name: str, replicate: int, key: str) -> str:
        """Name a folder of work, whose own name holds the start of its private key."""
        subject = name.rpartition(f"-r{replicate}-")[0][: -KEY_LENGTH - 1] or "job"
        public = f"{subject}-{key[:KEY_LENGTH]}-r{replicate}-{self.withholder.keyed(name)[:KEY_LENGTH]}"
        return self.withholder.note("folder", name, public)

    def _write_job(self, raw: RawJob, job: JobRecord, folder: Path) -> Privacy:
        privacy = self.withholder.privacy_of(raw.job.spec)
        if privacy.prompts:
            rows = (row for work in raw.job.spec.workloads for row in work.rows)
            privacy = replace(privacy, quotes=Quotes(text for row in rows for text in prompts_in(row.data)))
        warm_up = Privacy(variables=privacy.variables)
        folder.mkdir(parents=True, exist_ok=True)
        write_record(folder / JOB, job.model_copy(update={"job_id": folder.name}))
        with (folder / REQUESTS).open("w", encoding="utf-8") as file:
            for request in each_line(raw.folder / REQUESTS, RequestRecord):
                # A warm-up's text and row are execubench's own, but a picture or a clip in it is the user's.
                is_own = request.phase == "warmup" and not media_in(request.messages or ())
                public = self.withholder.public(request, warm_up if is_own else privacy)
                prompt_sha256 = None if public.prompt is None else sha256_text(public.prompt)
                public = public.model_copy(update={"job_id": folder.name, "prompt_sha256": prompt_sha256})
                file.write(public.model_dump_json(exclude_none=True) + "\n")
        if not privacy:
            _write_scrubbed_log(raw.folder, folder)
        for name in filter(_may_leave, file_names_in(raw.folder)):
            if not (privacy and name == SERVER_LOG):
                _link(raw.folder / name, folder / name)
        seal(folder)
        return privacy

    def _write_given_tables(self, private: Path, public: RawJob, privacy: Privacy) -> None:
        """Write the tables of a job that can't be graded without its prompts. They are published with it."""
        tables = self.tables(public.folder.name)
        parse_job(public, tables)
        requests = read_columns(tables, "requests")
        # Whether a reply loops is known only from its text.
        flags = read_columns(private, "requests", ["flags"])["flags"]
        write_table(tables, "requests", requests.set_column(requests.schema.get_field_index("flags"), "flags", flags))
        scores = (row for batch in read_columns(private, "scores").to_batches(BATCH_ROWS) for row in batch.to_pylist())
        write_table(tables, "scores", (self.withholder.public_fields("scores", row, privacy) for row in scores))
        for name in JOB_TABLES:
            write_table(self.public.tables(public.folder.name), name, read_columns(tables, name))

    def _link_sealed(self, source: Path, folder: Path, names: Iterable[str]) -> None:
        for name in (*names, MANIFEST):
            _link(source / name, folder / name)
            self.sources[folder / name] = source / name


def _order(job: JobRecord) -> tuple[bool, bool]:
    return bool(job.spec.audit), bool(job.spec.part)


def _may_leave(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in allowed()["files"])


def _link(file: Path, link: Path) -> None:
    """Link a file, unless its public form has been written."""
    if not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.absolute())


def _write_scrubbed_log(source: Path, folder: Path) -> None:
    """Write a job's log without local names, if it holds any. Earlier releases left them in."""
    if (log := source / SERVER_LOG).exists():
        text = log.read_text(encoding="utf-8", errors="replace")
        if (scrubbed := "\n".join(map(without_local_names, text.split("\n")))) != text:
            folder.mkdir(parents=True, exist_ok=True)
            write_text(folder / SERVER_LOG, scrubbed)


def _require_same_figures(private: Summary, public: Summary) -> None:
    ours, theirs = (
        [(cell.workload, name, metric.value) for cell in each.cells for name, metric in cell.metrics.items()]
        for each in (private, public)
    )
    if len(ours) != len(theirs) or not all(same(a[-1], b[-1]) for a, b in zip(ours, theirs, strict=True)):
        changed = sorted({workload for workload, _, _ in set(ours) ^ set(theirs)})
        raise ExecubenchError(
            f"Withholding what is private would change the figures of {', '.join(changed)}. Nothing was published. "
            "Pass on the variables with --keep-variable, or publish a run without that work."
        )
