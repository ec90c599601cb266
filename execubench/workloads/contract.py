"""The acceptance checks of contract 1, as a workload with a cell for each check.

They need nothing but the server: no tokenizer and no model file.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from execubench.engines.requests import Generate
from execubench.engines.timing import clocks_disagree, monotonic_stages, runner_stages
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.protocol import Protocol
from execubench.schemas.request import Exchange
from execubench.schemas.workload import Bucket, Row, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload, hold_chat, user
from execubench.workloads.selection import Selection, new_bucket, workload_spec
from execubench.workloads.verdicts import Conversation, ScoreDefinition, Tally, Unscored, Verdict

Exchanges = Sequence[Exchange]

LONG_CAP = 64
HELLO = [user("Say hello.")]
# Characters that few vocabularies hold as one token, in a pattern to continue. A small model continues only some.
PATTERNS = ("🦜" * 8, "鬱" * 32, "ꙮ" * 32)
UNIT = " a"


class CheckFailedError(Exception):
    """The server broke the contract."""


class UndecidableError(Exception):
    """The model did not produce the situation that the check is about."""


class Check(NamedTuple):
    send: Callable[[Session], object]
    judge: Callable[[Exchanges], None]


def _expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise CheckFailedError(f"{what}: expected {wanted!r:.200}, found {found!r:.200}")


def _answered(exchanges: Exchanges) -> Exchanges:
    for exchange in exchanges:
        if exchange.status != "ok":
            raise CheckFailedError(exchange.error)
        if not (exchange.engine_stats and exchange.prompt_tokens and exchange.sampled_tokens):
            raise CheckFailedError("the reply has no usage or no x_execuserve statistics")
    return exchanges


def _stat(exchange: Exchange, group: str, name: str) -> Any:
    stats = exchange.engine_stats.get(group)
    return stats.get(name) if isinstance(stats, dict) else None


def _ended_by_itself(exchange: Exchange) -> None:
    if exchange.finish_reason == "length" and exchange.sampled_tokens == exchange.max_tokens:
        raise UndecidableError(f"the model did not end its reply within {exchange.max_tokens} tokens")


def send_caps(session: Session) -> None:
    for cap in (1, LONG_CAP):
        session.ask(Generate(UNIT * 16, cap, ignore_eos=True))


def judge_caps(exchanges: Exchanges) -> None:
    for exchange in _answered(exchanges):
        cap = exchange.max_tokens
        if exchange.finish_reason == "stop" and exchange.sampled_tokens != cap:
            raise UndecidableError("the model ended before the cap, and the server can't ignore the end token")
        _expect(f"tokens sampled under a cap of {cap}", exchange.sampled_tokens, cap)
        _expect(f"tokens generated under a cap of {cap}", _stat(exchange, "runner_stats", "generated_tokens"), cap - 1)


def send_end_of_sequence(session: Session) -> None:
    whole = session.ask(Generate(HELLO, LONG_CAP))
    if whole.finish_reason == "stop" and (whole.sampled_tokens or 0) > 1:
        session.ask(Generate(HELLO, (whole.sampled_tokens or 0) - 1))


def judge_end_of_sequence(exchanges: Exchanges) -> None:
    """Judge the count of the end token.

    If the end token's step is counted, then one token fewer gives all of the text and no end.
    """
    whole, *shorter = _answered(exchanges)
    _ended_by_itself(whole)
    _expect("finish reason", whole.finish_reason, "stop")
    _expect("tokens generated", _stat(whole, "runner_stats", "generated_tokens"), (whole.sampled_tokens or 0) - 1)
    for exchange in shorter:
        _expect("the reply under a cap of one less", (exchange.reply, exchange.finish_reason), (whole.reply, "length"))


def judge_cache_off(exchanges: Exchanges) -> None:
    first, second = _answered(exchanges)
    _expect("cached tokens", [first.cached_tokens, second.cached_tokens], [0, 0])
    counts = [second.prompt_tokens, *(_stat(each, "runner_stats", "prompt_tokens") for each in exchanges)]
    _expect("the second prompt's count and the runner's two", counts, [first.prompt_tokens] * 3)


def judge_cache_on(exchanges: Exchanges) -> None:
    first, second = _answered(exchanges)
    _ended_by_itself(first)
    if not (second.prompt or "").startswith((first.prompt or "") + first.reply):
        raise UndecidableError("the chat template rewrites earlier turns, so the second does not extend the first")
    # The last sampled token never entered the cache.
    held = (first.prompt_tokens or 0) + (first.sampled_tokens or 0) - 1
    _expect("cached tokens of the second turn", second.cached_tokens, held)
    _expect("tokens prefilled", _stat(second, "runner_stats", "prompt_tokens"), (second.prompt_tokens or 0) - held)


def send_window(session: Session) -> None:
    """Send requests that fill the window.

    Two short prompts show what a unit costs under the server's tokenizer; from that, the window is filled.
    """
    short, longer = (session.ask(Generate(UNIT * units, 1)).prompt_tokens or 0 for units in (8, 16))
    if not 0 < short < longer:
        return
    window = session.endpoint.window()
    per_unit = -(-(longer - short) // 8)
    added = (window - 8 - short) // per_unit
    for total in (window + 1, window - 1):
        notes = {"window": window, "totals_before": session.endpoint.status().get("totals")}
        session.ask(Generate(UNIT * (8 + added), total - short - added * per_unit, ignore_eos=True, notes=notes))


def judge_window(exchanges: Exchanges) -> None:
    _answered(exchanges[:2])
    _expect("requests sent", len(exchanges), 4)
    over = exchanges[2]
    under = _answered(exchanges[3:])[0]
    if (under.prompt_tokens or 0) + under.max_tokens + 1 != under.notes["window"]:
        raise UndecidableError("the tokenizer merges the filler unevenly, so the window could not be met exactly")
    _expect("one token over the window", over.error if over.status == "error" else over.status, "overflow")
    _expect("the runner's totals after the refusal", _runner_totals(under), _runner_totals(over))


def _runner_totals(exchange: Exchange) -> list[Any]:
    totals = exchange.notes.get("totals_before")
    names = ("completed", "failed", "prompt_tokens")
    if not isinstance(totals, dict) or not totals.keys() >= set(names):
        raise UndecidableError("the server's status has no totals to show that its runner was not called")
    return [totals[name] for name in names]


def send_split_character(session: Session) -> None:
    for pattern in PATTERNS:
        if not session.ask(Generate(pattern, 1, notes={"character": pattern[0]})).reply.strip("\ufffd"):
            session.ask(Generate(pattern, 12))
            return


def judge_split_character(exchanges: Exchanges) -> None:
    *_, one_token, whole = _answered(exchanges)
    if whole.max_tokens == 1:
        raise UndecidableError("the model's first token was always a whole character")
    _expect("the first character", whole.reply[:1], one_token.notes["character"])
    _expect("broken characters before the cap", whole.reply.rstrip("\ufffd").count("\ufffd"), 0)
    token, text = (_stat(whole, "monotonic", name) for name in ("first_sampled_token_ns", "first_callback_ns"))
    _expect("the first token precedes the first text", bool(token and text and token < text), True)


def send_special_token(session: Session) -> None:
    """Send a request that ends at once.

    Given its own finished reply to continue, a model has only the end token left to say.
    """
    whole = session.ask(Generate(HELLO, LONG_CAP))
    if whole.finish_reason == "stop" and whole.prompt:
        session.ask(Generate(whole.prompt + whole.reply, 1))


def judge_special_token(exchanges: Exchanges) -> None:
    whole, *rest = _answered(exchanges)
    _ended_by_itself(whole)
    _expect("requests sent", len(exchanges), 2)
    if rest[0].reply:
        raise UndecidableError("the model went on with text in place of its end token")
    _expect("tokens sampled", rest[0].sampled_tokens, 1)
    _expect("runner statistics came back", runner_stages(rest[0]) is not None, True)
    _expect("the prompt came back", (rest[0].prompt or "").endswith(whole.reply), True)


def judge_clocks(exchanges: Exchanges) -> None:
    (exchange,) = _answered(exchanges)
    steady = monotonic_stages(exchange)
    wall = runner_stages(exchange)
    _expect("both clocks came back", bool(steady and wall), True)
    if clocks_disagree(exchange, Protocol()):
        raise CheckFailedError(f"the monotonic clock gives {steady} and the runner's gives {wall}")


def send_prompt_echo(session: Session) -> None:
    session.ask(Generate(HELLO, 1, notes={"applied": session.endpoint.render(HELLO)}))


def judge_prompt_echo(exchanges: Exchanges) -> None:
    (exchange,) = _answered(exchanges)
    _expect("the echoed prompt", exchange.prompt, exchange.notes["applied"])


CHECKS = {
    "caps": Check(send_caps, judge_caps),
    "end-of-sequence": Check(send_end_of_sequence, judge_end_of_sequence),
    "cache-off": Check(lambda session: [session.ask(Generate(HELLO, 8)) for _ in range(2)], judge_cache_off),
    "cache-on": Check(lambda session: hold_chat(["Say hello.", "Say goodbye."], LONG_CAP, session), judge_cache_on),
    "window": Check(send_window, judge_window),
    "split-character": Check(send_split_character, judge_split_character),
    "special-token": Check(send_special_token, judge_special_token),
    "clocks": Check(lambda session: session.ask(Generate(UNIT * 16, LONG_CAP, ignore_eos=True)), judge_clocks),
    "prompt-echo": Check(send_prompt_echo, judge_prompt_echo),
}


class Contract(Workload):
    scores = {"passed": ScoreDefinition("times that the check held / times that it could be decided")}
    settings = frozenset()
    sizes = {"": (1, 20)}
    nominal_tokens = (128, LONG_CAP)
    scores_answers = False

    def generations(self, row: Row) -> int:
        return 4

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        subject.require_template()
        return contract_spec()

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        CHECKS[row.bucket].send(session)

    def verdict(self, conversation: Conversation) -> Verdict:
        try:
            CHECKS[conversation.row.bucket].judge(conversation.exchanges)
        except CheckFailedError as failure:
            return Verdict({"passed": Tally(False)}, str(failure))
        except UndecidableError as reason:
            return Verdict({"passed": Unscored(str(reason))}, str(reason))
        return Verdict({"passed": Tally(True)})


def contract_spec() -> WorkloadSpec:
    buckets = [new_bucket(name, LONG_CAP, "as written", kind="check") for name in CHECKS]
    return workload_spec("contract", [Selection(each, [Row(id="0", bucket=each.name, data={})]) for each in buckets])
