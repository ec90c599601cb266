"""ExecuServe's routes over our own server: with contract 1, and as the released app answers, faults included."""

import json
import re
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from execubench.devices.procfs import MEMORY_KEYS, parse_kib
from execubench.engines.server.handler import Handler, Server
from execubench.engines.server.messages import MediaShelf
from execubench.engines.server.service import FEATURES, ApiError, ChatRequest, Extension, Service
from execubench.errors import ExecubenchError
from execubench.models.chat_template import read_chat_template
from execubench.models.files import ModelFiles
from execubench.schemas.job import Load, RuntimeIdentity
from inside.runtime import start_runtime

STATE = Path("/data/stand-in")
# The app has templates and stop markers of its own, by a family in the file's name. This one knows the tiny model's.
FAMILY = Path("/opt/family")
FAMILY_NAME = "tiny"
END_TOKEN = "<|im_end|>"
IN_CALL = STATE / "in_native_call"
BROKEN = STATE / "broken"
SEVERE = 3
QUEUE_MS = 150
WHOLE_CHARACTERS = 1600
PIECE_CHARACTERS = 800


def knob(name, pattern=r"(\d+)"):
    found = re.search(pattern, file.read_text()) if (file := STATE / name).exists() else None
    return int(found[1]) if found else 0


def is_paused():
    return knob("thermalservice", r"Thermal Status: (\d)") >= SEVERE


def broken_models():
    """A model in whose call the process died is barred from then on."""
    broken = json.loads(BROKEN.read_text()) if BROKEN.exists() else {}
    if IN_CALL.exists():
        broken[IN_CALL.read_text()] = "The app closed while this model was running."
        BROKEN.write_text(json.dumps(broken))
        IN_CALL.unlink()
    return broken


@contextmanager
def native_call(name):
    IN_CALL.write_text(name)
    try:
        yield
    finally:
        IN_CALL.unlink(missing_ok=True)


class AppServer(Server):
    write_log = print

    def __init__(self, handler, models, extras):
        self.runner = start_runtime()
        self.models = models
        self.extras = extras
        self.loaded = False
        self.runs = []
        self.last_exchange = None
        self.service = SimpleNamespace(key=extras["key"], files=SimpleNamespace(processor=None))
        self.broken = broken_models()
        super().__init__(("127.0.0.1", int(extras["port"])), handler)
        # As soon as it listens, it loads its default model. One that it does not have is skipped.
        if (models / f"{extras['model']}.pte").exists() and extras["model"] not in self.broken:
            self.load(extras["model"])

    def load(self, name):
        if name in self.broken:
            raise ApiError(500, f"{self.broken[name]} Retry it in the app.", code="model_load_failed")
        with native_call(name):
            self._load(name)

    def unload(self):
        self.runner.hang_up()
        self.runner = start_runtime()
        self.loaded = False

    def _load(self, name):
        if not (self.models / f"{name}.pte").exists():
            raise ApiError(404, "No such model.", code="model_not_found")
        template = read_chat_template(FAMILY / "chat_template.jinja", FAMILY / "tokenizer_config.json")
        files = ModelFiles(name, self.models / f"{name}.pte", self.models / f"{name}.tokenizer.json", template)
        threads = int(self.extras["threads"]) or 1
        (STATE / "app_threads").write_text(self.extras["threads"])
        runtime = RuntimeIdentity.model_construct(engine="execuserve", executorch="1.5.1", threads=threads)
        load = Load(load_ms=0, baseline_rss_kib=None)
        try:
            self.runner.call("configure", threads=threads)
            self.runner.call("load", program=str(files.pte), method="forward", profile=0)
            self.service = Service(
                files, runtime, load, self.runner, self.extras["key"], 0, MediaShelf(files, None, None)
            )
            self.loaded = True
        except ExecubenchError as error:
            raise ApiError(500, str(error), code="model_load_failed") from None


class ContractHandler(Handler):
    def log_message(self, *_):
        pass

    def _route(self, body):
        route = self.path.partition("?")[0]
        self._check_access(needs_key=route != "/health")
        if loading := re.fullmatch("/v1/execuserve/models/(.+)/load", route):
            self.server.load(loading[1])
        if unloading := route.endswith("/unload"):
            self.server.unload()
        if loading or unloading or route == "/v1/execuserve/status":
            admission = "paused_thermal" if is_paused() else "open"
            known = {"lane": "idle", "resident": [], "admission": admission, "broken": self.server.broken}
            self._send(known | self._status())
        elif route == "/v1/execuserve/capabilities":
            self._capabilities()
        elif route == "/v1/execuserve/runs":
            self._send({"object": "list", "data": self.server.runs[::-1][:8]})
        elif route.endswith("completions") and is_paused():
            raise ApiError(503, "The phone is too hot.", code="server_overloaded")
        elif route.endswith("completions"):
            with native_call(self.server.service.model_id):
                super()._route(body)
        elif route == "/apply-template" and FAMILY_NAME not in self.server.service.model_id:
            raise ApiError(400, "No chat template is known for this model.", code="unsupported_model")
        else:
            super()._route(body)

    def _status(self):
        own_memory = parse_kib(Path("/proc/self/status").read_text(), MEMORY_KEYS)
        return (self.server.service.status() if self.server.loaded else {}) | own_memory

    def _capabilities(self):
        self._send({"benchmark": {"contract": 1, "features": [*FEATURES, "status_memory"]}})

    def text(self, pieces):
        for piece in pieces:
            time.sleep(knob("token_delay_ms") / 1000)
            super().text([piece])


class ReleasedHandler(ContractHandler):
    def _status(self):
        return {"resident": self.server.service.status()["resident"]} if self.server.loaded else {}

    def _capabilities(self):
        self._start(404, {"Content-Length": "0"})

    def _complete(self, prompt, options):
        server = self.server
        chat = isinstance(options, ChatRequest)
        if len(server.service.tokenizer.encode(prompt.text)) + options.cap > server.service.window:
            (STATE / "overran").write_text("The released app has no guard for this.")
        reuse = chat and server.last_exchange and prompt.text.startswith(server.last_exchange)
        options.x_execuserve = Extension(cache="on" if reuse else "off")
        time.sleep(QUEUE_MS / 1000)
        whole_generate = server.service.generate

        def generate(*arguments, **keywords):
            self._result = result = whole_generate(*arguments, **keywords)
            if result.finish_reason == "stop" and FAMILY_NAME not in server.service.model_id:
                self.text([END_TOKEN])
            server.last_exchange = (
                prompt.text + "".join(result.pieces) if chat and result.finish_reason == "stop" else None
            )
            return result

        self._result = None
        server.service.generate = generate
        try:
            super()._complete(prompt, options)
        finally:
            del server.service.generate

    def _end_stream(self, *events):
        if self._result and "x_execuserve" in events[-1]:
            self._as_released(events[-1])
        super()._end_stream(*events)

    def _as_released(self, event):
        result = self._result
        marks = event.pop("x_execuserve")["runner_stats"]
        prefill_ms = marks["prompt_eval_end_ms"] - marks["inference_start_ms"]
        decode_ms = marks["inference_end_ms"] - marks["prompt_eval_end_ms"]
        # The app has no tokenizer, so it guesses at all but the last piece of a long prompt.
        long = len(result.prompt) > WHOLE_CHARACTERS
        guessed = (len(result.prompt) - PIECE_CHARACTERS) // 5 if long else 0
        event["usage"]["prompt_tokens"] = tokens = guessed + 200 if long else result.prompt_tokens
        # Its cache holds earlier replies as the runtime saw them: for some families, with an empty think block.
        tokens += knob("think_tokens") if result.cached_tokens else 0
        count = len(result.sampled)
        if event["object"] != "text_completion":
            event["timings"] = {
                "queue_ms": QUEUE_MS,
                "first_token_ms": QUEUE_MS + prefill_ms,
                "predicted_n": count,
                "predicted_ms": decode_ms,
                "predicted_per_second": 1000 * count / max(decode_ms, 1),
            }
        run = {
            "id": event["id"].partition("-")[2],
            "prompt_tokens": tokens,
            "cached_tokens": result.cached_tokens,
            "estimated_prompt_tokens": guessed,
            "completion_tokens": count,
            "queue_ms": QUEUE_MS,
            "load_ms": 0,
            "prefill_ms": prefill_ms,
            "first_token_ms": QUEUE_MS + prefill_ms,
            "decode_ms": decode_ms,
        }
        self.server.runs.append(run)
