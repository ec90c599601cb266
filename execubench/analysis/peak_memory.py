"""The highest memory that a job's engine reached."""

import pyarrow as pa
import pyarrow.compute as pc

from execubench.analysis.tables import TableRow


def peak_sample(samples: pa.Table) -> TableRow | None:
    """Return the sample with the highest memory, or None if no sample has any."""
    known = samples.filter(pc.is_valid(samples["rss_kib"]))
    if not known.num_rows:
        return None
    highest = pc.coalesce(known["hwm_kib"], known["rss_kib"])
    position = pc.index(highest, pc.max(highest)).as_py()
    return dict(known.slice(position, 1).to_pylist()[0])


def peak_footprint_sample(samples: pa.Table) -> TableRow | None:
    """Return the sample with the highest physical footprint. Only a Mac's samples have one."""
    highest = pc.max(samples["peak_footprint_kib"])
    if not highest.is_valid:
        return None
    position = pc.index(samples["peak_footprint_kib"], highest).as_py()
    return dict(samples.slice(position, 1).to_pylist()[0])


def sampled_peak_mib(sample: TableRow) -> float:
    """Return a sample's high-water mark, or its resident size where the device keeps no mark."""
    return float(sample["hwm_kib"] or sample["rss_kib"]) / 1024


def process_peak_mib(*peaks_mib: float | None) -> float | None:
    """Return the highest of the sampled peak and those that launches reported. Samples can miss a short launch."""
    return max(filter(None, peaks_mib), default=None)
