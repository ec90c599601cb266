"""``execubench models``"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from execubench.cli.common import debug_option, json_option, print_json, runtime_option, say
from execubench.errors import ExecubenchError

if TYPE_CHECKING:
    from execubench.schemas.export_report import Recipe


@click.group()
def models() -> None:
    """Export models."""


@models.command()
@click.argument("source")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Copy the files here from the cache.")
@click.option("--window", type=int, metavar="N", help="Tokens that the KV cache holds. [default: 8192]")
@click.option("--prefill-chunk", type=int, metavar="N", help="Most tokens in one call. [default: 512, or the window]")
@click.option(
    "--quantization", type=click.Choice(["8da4w", "8da8w", "fp32"], case_sensitive=False), help="[default: 8da4w]"
)
@runtime_option
@json_option
@debug_option
def export(
    source: str,
    out: Path | None,
    window: int | None,
    prefill_chunk: int | None,
    quantization: str | None,
    runtime: str | None,
    as_json: bool,
) -> None:
    """Export a Llama-architecture checkpoint, and check the file against the source model's logits.

    SOURCE is a folder, owner/repo or hf://owner/repo@revision. Prints the path of the .pte.
    """
    from execubench.models.export import ensure_export, read_report, report_path
    from execubench.models.export_copy import export_to

    recipe = _recipe(window, prefill_chunk, quantization)
    pte = export_to(out, source, recipe, runtime) if out else ensure_export(source, recipe, runtime)
    if as_json:
        print_json({"pte": str(pte), "report": str(report_path(pte)), **read_report(pte).model_dump(mode="json")})
    else:
        say(str(pte))


def _recipe(window: int | None, prefill_chunk: int | None, quantization: str | None) -> "Recipe":
    from pydantic import ValidationError

    from execubench.schemas.export_report import Recipe

    if window is not None and prefill_chunk is None:
        prefill_chunk = min(window, Recipe().prefill_chunk)
    given = {"window": window, "prefill_chunk": prefill_chunk, "quantization": quantization}
    try:
        return Recipe.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        flag = str(first["loc"][0]).replace("_", "-") if first["loc"] else "prefill-chunk"
        raise ExecubenchError(f"Change --{flag}: {first['msg'].removeprefix('Value error, ')}.") from None
