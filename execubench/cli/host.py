"""``execubench host``"""

import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from execubench.cli.common import FILE, json_option, print_json, runtime_option, say, store_option
from execubench.errors import ExecubenchError, GateError, UndecidedError

if TYPE_CHECKING:
    from execubench.host import LocalModel

log = logging.getLogger(__name__)

KEY_VARIABLE = "EXECUBENCH_API_KEY"


@click.group()
def host() -> None:
    """Run a model, or serve it on this machine's loopback."""


def model_arguments(command: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        json_option,
        store_option,
        click.option("--threads", type=click.IntRange(1, 1024), help="[default: one for each physical core]"),
        runtime_option,
        click.option("--engine", metavar="NAME", help="builtin, aar or python. [default: as for `run`]"),
        click.option("--aar", type=click.Path(exists=True, path_type=Path), help="An AAR, or a folder of libraries."),
        click.option(
            "--device", default="host", show_default=True, help="Where the model runs: host, adb or adb:SERIAL."
        ),
        click.option("--method", help="Of a file with several LLMs, as with LoRA, the one to run."),
        click.option("--chat-template", type=FILE, help="A Jinja file or a tokenizer_config.json."),
        click.option("--tokenizer", "tokenizer_flag", type=FILE, help="The same as TOKENIZER."),
        click.option("--model", help="The same as PTE."),
        click.argument("tokenizer", type=FILE, required=False),
        click.argument("pte", required=False),
    ):
        command = decorate(command)
    return command


def _either(argument: str | Path | None, flag: str | Path | None, name: str) -> str | None:
    """Return what was given as an argument or as its flag."""
    if argument and flag and argument != flag:
        raise ExecubenchError(f"Both {argument} and --{name} {flag} were given. Keep one.")
    return str(argument or flag or "") or None


def _loaded(given: dict[str, Any], **serving: Any) -> "AbstractContextManager[LocalModel]":
    from execubench.host import local_model
    from execubench.schemas.plan import ModelEntry

    entry = ModelEntry(
        model=_either(given["pte"], given["model"], "model") or "default",
        tokenizer=_either(given["tokenizer"], given["tokenizer_flag"], "tokenizer"),
        chat_template=given["chat_template"] and str(given["chat_template"]),
        method=given["method"],
    )
    where = {"device_name": given["device"], "engine": given["engine"], "aar": given["aar"], "store": given["store"]}
    return local_model(entry, given["runtime"], given["threads"], **where, **serving)


@host.command()
@model_arguments
@click.option("--prompt", default="What is the capital of France?", show_default=True)
@click.option("--image", type=FILE, multiple=True, help="A picture to ask about. May be repeated.")
@click.option("--audio", type=FILE, multiple=True, help="A clip to ask about. May be repeated.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--max-tokens", type=click.IntRange(1), help="[default: 128, or a quarter of a small window]")
@click.option("--ignore-eos", is_flag=True, help="Go on past the end token.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Write the full record as JSON.")
def run(prompt: str, raw: bool, max_tokens: int | None, ignore_eos: bool, out: Path | None, **given: Any) -> None:
    """Answer one prompt. PTE is a file, an inventory name or an hf:// address; by default, the default model."""
    from execubench.common.files import write_text

    if raw and (given["image"] or given["audio"]):
        raise ExecubenchError("A picture or a clip needs the chat template. Leave out --raw.")
    with _loaded(given, media_files={"image": given["image"], "audio": given["audio"]}) as model:
        record = model.generate(prompt, max_tokens, raw, ignore_eos)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_text(out, json.dumps(record, indent=2) + "\n")
    if given["as_json"]:
        print_json(record)
        return
    say(record["reply"])
    names = ("prompt_tokens", "decode_steps", "ttft_ms", "encoder_ms", "prefill_tps", "decode_tps", "peak_rss_mib")
    figures = ", ".join(f"{name} {round(record[name], 1):g}" for name in names if record[name] is not None)
    log.info("%s (one request with no warm-up; `execubench run` measures)", figures)


@host.command()
@model_arguments
@click.option("--port", type=click.IntRange(0, 65535), default=8080, show_default=True, help="0 takes a free one.")
@click.option("--key", envvar=KEY_VARIABLE, show_envvar=True, help="The API key. [default: a new one, printed]")
def serve(port: int, key: str | None, **given: Any) -> None:
    """Serve a model on loopback over OpenAI's API, until Ctrl-C."""
    if key is not None and not (key.isascii() and key.isprintable() and key == key.strip() and key):
        raise ExecubenchError("The key must be printable ASCII with no space at its ends. Choose another.")
    with _loaded(given, port=port, key=key) as model:
        address = {"url": f"{model.client.url}/v1", "model": model.client.model}
        if not key:  # A key that the user chose is not repeated.
            address["key"] = model.client.key
        lines = (f"{name}: {value}" for name, value in address.items())
        say(json.dumps(address) if given["as_json"] else "\n".join(lines))
        with suppress(KeyboardInterrupt):
            model.serve_until_stopped()


@host.command()
@click.argument("url")
@click.option("--key", envvar=KEY_VARIABLE, show_envvar=True, required=True, help="The server's API key.")
@click.option("--model", help="The model's id on that server. [default: its first]")
@json_option
def check(url: str, key: str, model: str | None, as_json: bool) -> None:
    """Run the contract's acceptance checks against any server.

    Exits 3 if one fails, and 4 if the model did not let one be decided.
    """
    from execubench.engines.client import ServerClient
    from execubench.harness.acceptance import check_server

    results = []
    for each in check_server(ServerClient(url, key, model)):
        results.append(each)
        if not as_json:
            say(f"{each.check:<16} {each.result:<10} {each.detail or ''}".rstrip())
    if as_json:
        print_json({"checks": [vars(each) for each in results]})
    if failed := [each.check for each in results if each.result == "failed"]:
        raise GateError(f"The server does not meet contract 1: {', '.join(failed)} failed. Don't cite its timings.")
    if any(each.result == "undecided" for each in results):
        raise UndecidedError("No check failed, but this model leaves some undecided. Try an instruction-tuned one.")


@host.command(params=[each for each in serve.params if each.name not in ("port", "key", "runtime")])
@click.option("--a", default="1.5.1", show_default=True, metavar="VERSION")
@click.option("--b", default="1.6.0", show_default=True, metavar="VERSION")
@click.option("--prompt", "prompts", multiple=True, help="May be repeated. [default: five of execubench's own]")
@click.option("--max-tokens", type=click.IntRange(1), default=96, show_default=True)
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Write every piece to this file.")
def compare(a: str, b: str, prompts: tuple[str, ...], max_tokens: int, out: Path | None, **given: Any) -> None:
    """Show a model's text under two runtimes, and the piece at which they part."""
    from execubench.common.files import write_text
    from execubench.host import common_engine, described, side_by_side

    engine = given["engine"] or common_engine([a, b])
    found = side_by_side(
        lambda version: _loaded(given | {"runtime": version, "engine": engine}), [a, b], prompts, max_tokens
    )
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_text(out, json.dumps(found, ensure_ascii=False) + "\n")
    if given["as_json"]:
        print_json(found)
    else:
        say(described(found))


@host.command()
@click.argument("path", metavar="RAW_FOLDER", type=click.Path(exists=True, path_type=Path))
@click.option("--runtime", hidden=True, expose_value=False)  # Scripts may pass it. One reader takes every version.
@json_option
def profile(path: Path, as_json: bool) -> None:
    """Show the whole profile of a job that ran with --profile, or the events of any ETDump file."""
    from execubench.analysis.profiles import profiles_of
    from execubench.report.profiles import profile_section, read_events
    from execubench.report.tables import Table, print_section, print_table

    events = read_events(path)
    profiles = profiles_of([path])
    if as_json:
        print_json({"events": events, "profiles": [each.model_dump() for each in profiles]})
    elif profiles:
        for each in profiles:
            print_section(profile_section(f"Profile of {each.stage}", each, shown=None))
    else:
        rows = [[each["name"], str(each["calls"]), f"{each['ms']:.3f}"] for each in events]
        print_table(Table("Profile", ["event", "calls", "ms an execution"], rows))
        say("Events nest: Method::execute holds the rest, and a delegate's call holds its operators.")


COMMANDS = (host,)
