"""``execubench ui`` and ``publish``"""

from contextlib import suppress
from pathlib import Path

import click

from execubench.cli.common import (
    FILE,
    data_dir_option,
    debug_option,
    debugging,
    json_option,
    print_json,
    say,
    store_option,
)


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), default=4200, show_default=True)
@click.option("--scan-cron", metavar="CRON", help="When to scan the Hub, in UTC, or `off`. [default: 17 3 * * *]")
@click.option("--org", "organisation", metavar="NAME", help="The organisation to scan. [default: experimentalmachines]")
@click.option("--benchmark-new", is_flag=True, help="After each scan, benchmark new files on this machine.")
@store_option
@debug_option
def ui(port: int, scan_cron: str | None, organisation: str | None, benchmark_new: bool, store: Path) -> None:
    """Start Prefect's UI with a worker and every deployment, until Ctrl-C. `run` then reports to it."""
    from execubench.flows.serving.deployments import NIGHTLY, deployments
    from execubench.flows.serving.settings import configure_prefect
    from execubench.models.inventory.pins import DEFAULT_ORGANISATION, checked_organisation
    from execubench.store.opening import open_store

    configure_prefect(verbose=debugging())
    from execubench.flows.serving.ui import checked_cron, serve_ui

    cron = None if (scan_cron or "").lower() == "off" else checked_cron(scan_cron or NIGHTLY)
    nightly = {
        "organisation": checked_organisation(organisation or DEFAULT_ORGANISATION),
        "benchmark_new": benchmark_new,
    }
    with suppress(KeyboardInterrupt):
        serve_ui(port, deployments(open_store(store).address, cron, **nightly), lambda url: say(f"Prefect's UI: {url}"))


@click.command()
@click.argument("results")
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="A new folder.")
@click.option("--upload", metavar="OWNER/NAME", help="Also upload it to this dataset. A new one is made private.")
@click.option("--sign", "key", type=FILE, metavar="KEY", help="Sign the folder with this SSH key.")
@store_option
@data_dir_option
@json_option
@debug_option
def publish(
    results: str, out: Path, upload: str | None, key: Path | None, store: Path, data_dir: Path | None, as_json: bool
) -> None:
    """Make a run or a comparison into a folder fit to be a Hugging Face dataset. Nothing is uploaded unless you ask."""
    from execubench.publish.build import build_publication
    from execubench.publish.upload import upload_dataset
    from execubench.store.opening import open_store

    publication = build_publication(open_store(store).find_results(results), out, data_dir, key)
    address = upload_dataset(out, upload) if upload else None
    if as_json:
        print_json(
            {"folder": str(out), "files": len(publication.files), "withheld": publication.withheld, "uploaded": address}
        )
        return
    say(f"Wrote {len(publication.files)} files to {out}. `execubench verify {out}` checks them.")
    if publication.withheld:
        say(f"The prompts of {len(publication.withheld)} jobs are withheld, for their licence.")
    if publication.scrubbed:
        say(f"Local paths or names were replaced in {len(publication.scrubbed)} logs.")
    if address:
        say(f"Uploaded to {address}")
