"""How far a model's predictions are from a reference's, on the same tokens."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from execubench.common.files import write_text
from execubench.common.hashing import sha256_json
from execubench.common.locations import cache_dir, packaged
from execubench.engines.requests import Score
from execubench.errors import ExecubenchError, NotApplicableError
from execubench.models.chat_template import ChatTemplate
from execubench.models.reference import Logits, Passage, Reference, require_same_vocabulary
from execubench.models.tokenizer import Tokenizer
from execubench.options import Option
from execubench.pte.encoders import NOUNS
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.protocol import MEASUREMENT_VERSION
from execubench.schemas.request import ScoredToken
from execubench.schemas.workload import Bucket, DatasetIdentity, Ineligible, Row, WorkloadSpec
from execubench.workloads.base import Session, Subject, Workload, user
from execubench.workloads.selection import first_rows, new_bucket
from execubench.workloads.smoke import picture_questions
from execubench.workloads.speed import prose
from execubench.workloads.verdicts import Conversation, ScoreDefinition, Tally, Unscored, Verdict

if TYPE_CHECKING:  # The harness imports this module, and a test host has no numpy.
    from numpy.random import RandomState

log = logging.getLogger(__name__)

NAME = "fidelity"
BUCKET = "all"
# Where each range of positions starts.
POSITION_RANGES = (0, 32, 128, 512)
QUOTED_CHARACTERS = 80
# Of a prompt, for the report.
SHOWN_TOKENS = 48
PREDICTED_TOKENS = 32
PROSE_PROMPT_TOKENS = (4, 8, 16, 24, 48, 64, 96, 128, 192, 256, 512, 1024)
# Between the starts of two passages of prose.
PROSE_STRIDE_CHARACTERS = 3000
MAX_CHARACTERS_PER_TOKEN = 10
# In place of minus infinity, which JSON lacks.
LOWEST = -1e4
DECIMALS = 7
TOP_TOKENS = 32
SAMPLED_TOKENS = 16
# What float32 log-probabilities can say of the probability that is left over.
RESOLUTION = 1e-7
# Of the passages that a comparison scores unasked. A token costs a step of decode, and there are two arms.
BRIEF_PROMPT_TOKENS = 256
BRIEF_PREDICTED_TOKENS = 24

ABOUT_THE_TONE = {"id": "tone", "prompt": "What do you hear?", "reply": "I hear one tone, whose pitch rises slowly."}

Expectation = dict[str, Any]


class Fidelity(Workload):
    modality = "tokens"
    tensor_counterpart = "tensor-fidelity"
    needs_reference = True
    settings = frozenset({"max_kl", "min_cosine"})
    sizes = {"": (24, 1)}
    scores = {
        "kl_nats": ScoreDefinition(
            f"KL(reference, model), exact over the reference's {TOP_TOKENS} likeliest tokens and estimated from "
            f"{SAMPLED_TOKENS} drawn from the rest / predicted tokens",
            "lower",
            "nats",
        ),
        "kl_lower_bound_nats": ScoreDefinition(
            "the same KL with the rest taken as one token / predicted tokens", "lower", "nats"
        ),
        "top1_agreement": ScoreDefinition("positions at which both find the same token likeliest / predicted tokens"),
        "perplexity": ScoreDefinition(
            "exp(the text's negative log-probability / predicted tokens)", "lower", "ratio", is_exponential=True
        ),
        "reference_perplexity": ScoreDefinition("the same, by the reference", "neither", "ratio", is_exponential=True),
    }
    also_shown = ("top1_agreement", "perplexity", "reference_perplexity")

    def plan(self, entry: WorkloadEntry, subject: Subject) -> WorkloadSpec:
        if entry.min_cosine is not None and entry.max_kl is None:
            raise ExecubenchError(f"An LLM's fidelity has no cosine. Hold it to {Option.MAX_KL}.")
        reference = subject.reference()
        named = all_passages(subject.tokenizer, subject.template_if_any())
        if subject.encoder and reference.takes(subject.encoder):
            named += _with_media(subject)
        elif subject.encoder:
            log.warning("%s has no such encoder, so the fidelity is that of text alone.", reference.name)
        require_same_vocabulary(reference, subject.vocabulary, subject.tokenizer, [each.text for each in named])
        window = min(subject.window, reference.window or subject.window)
        fitting = [each for each in named if len(each.passage.prompt) + len(each.passage.tokens) <= window]
        if not fitting:
            raise NotApplicableError(f"No passage fits the window of {window} tokens.")
        passages = [each.passage for each in fitting]
        rows = [
            Row(
                id=each.id,
                bucket=BUCKET,
                data={**each.passage.as_data(), "kind": each.kind, "text": each.text, "expected": expected}
                | {"before": subject.tokenizer.decode(each.passage.prompt[-SHOWN_TOKENS:])},
                prompt_tokens=len(each.passage.prompt),
            )
            for each, expected in zip(fitting, expectations(reference, passages), strict=True)
        ]
        dataset = DatasetIdentity(
            name=NAME,
            sha256=expectations_key(reference, passages),
            origin=f"predicted by {reference.name}",
            licence="Apache-2.0",
        )
        too_long = [
            Ineligible(row=each.id, prompt_tokens=len(each.passage.prompt)) for each in named if each not in fitting
        ]
        bucket = new_bucket(BUCKET, max(len(each.tokens) for each in passages), "as written", dataset)
        bucket = bucket.model_copy(update={"modality": "tokens", "ineligible": too_long})
        chosen = first_rows(rows, entry.rows, subject.seed)
        return WorkloadSpec(name=NAME, uses_chat_template=bool(subject.chat_template), buckets=[bucket], rows=chosen)

    def converse(self, row: Row, bucket: Bucket, session: Session) -> None:
        watched = [each["watched"] for each in row.data.get("expected", ())]
        session.ask(Score(row.data["prompt"], row.data["tokens"], top=1, watched=watched, media=row.media))

    def verdict(self, conversation: Conversation) -> Verdict:
        if conversation.exchanges and (scored := conversation.exchanges[0].scored):
            return _verdict(conversation.row, scored)
        return Verdict(dict.fromkeys(self.scores, Unscored("No request succeeded.")))


def passages_to_pair(subject: Subject, count: int | None, in_full: bool) -> WorkloadSpec:
    """Return the passages with no reference, for a comparison that pairs its arms' scores of them."""
    template = None if subject.template_error else subject.chat_template
    predicted = PREDICTED_TOKENS if in_full else BRIEF_PREDICTED_TOKENS
    passages = {
        each.id: replace(each.passage, tokens=each.passage.tokens[:predicted])
        for each in (*all_passages(subject.tokenizer, template), *_with_media(subject))
        if in_full or each.passage.media or len(each.passage.prompt) <= BRIEF_PROMPT_TOKENS
    }
    rows = [
        Row(id=name, bucket=BUCKET, data=each.as_data(), prompt_tokens=len(each.prompt))
        for name, each in passages.items()
        if len(each.prompt) + len(each.tokens) <= subject.window
    ]
    if not rows:
        raise NotApplicableError(f"No passage fits the window of {subject.window} tokens.")
    sha256 = sha256_json([{name: row.data[name] for name in ("prompt", "tokens")} for row in rows])
    dataset = DatasetIdentity(name=NAME, sha256=sha256, origin="execubench", licence="Apache-2.0")
    bucket = new_bucket(BUCKET, predicted, "paired", dataset).model_copy(update={"modality": "tokens"})
    chosen = first_rows(rows, count, subject.seed)
    return WorkloadSpec(name=NAME, uses_chat_template=bool(template), buckets=[bucket], rows=chosen)


def _verdict(row: Row, scored: Sequence[ScoredToken]) -> Verdict:
    expected = row.data["expected"]
    count = len(scored)
    found = [divergence(theirs, ours.watched) for theirs, ours in zip(expected, scored, strict=True)]
    estimates = [each.estimate for each in found]
    agreeing = sum(ours.top[0][0] == theirs["watched"][0] for theirs, ours in zip(expected, scored, strict=True))
    scores = {
        "kl_nats": _mean_kl(estimates),
        "kl_lower_bound_nats": _mean_kl([each.lower_bound for each in found]),
        "top1_agreement": Tally(agreeing, count),
        "perplexity": Tally(-sum(each.log_probability for each in scored), count),
        "reference_perplexity": Tally(-sum(each["own"] for each in expected), count),
    }
    parts: dict[str, list[float]] = {row.data["kind"]: estimates}
    for index, estimate in enumerate(estimates):
        start = max(each for each in POSITION_RANGES if each <= len(row.data["prompt"]) + index)
        for part in ("decode" if index else "prefill", f"from position {start}"):
            parts.setdefault(part, []).append(estimate)
    scores |= {f"kl_nats:{part}": _mean_kl(values) for part, values in parts.items()}
    quoted = " ".join(row.data["text"].split())[:QUOTED_CHARACTERS]
    return Verdict(scores, f'{max(sum(estimates), 0) / count:.2g} nats in "{quoted}"')


def _mean_kl(values: Sequence[float]) -> Tally:
    """Rounding can leave the sum for two equal models a little below zero."""
    return Tally(max(sum(values), 0), len(values))


@dataclass(frozen=True)
class NamedPassage:
    id: str
    kind: str
    passage: Passage
    text: str
    """What is predicted."""


def all_passages(tokenizer: Tokenizer, template: ChatTemplate | None) -> list[NamedPassage]:
    """Return the texts on which two models are compared: public-domain prose, and chats in the model's template."""
    return [*_prose(tokenizer), *(_chats(tokenizer, template) if template else ())]


def _prose(tokenizer: Tokenizer) -> Iterator[NamedPassage]:
    book, _ = prose()
    for number, length in enumerate(PROSE_PROMPT_TOKENS):
        start = book.index(". ", number * PROSE_STRIDE_CHARACTERS) + 2
        end = length + PREDICTED_TOKENS
        tokens = tokenizer.encode_raw(book[start : start + MAX_CHARACTERS_PER_TOKEN * end])
        passage = Passage(tokens[:length], tokens[length:end])
        yield NamedPassage(f"prose-{length}", "prose", passage, tokenizer.decode(passage.tokens))


def _chats(tokenizer: Tokenizer, template: ChatTemplate) -> Iterator[NamedPassage]:
    for line in packaged("data", "workloads", "fidelity.jsonl").read_text(encoding="utf-8").splitlines():
        chat = json.loads(line)
        prompt = tokenizer.encode_chat(template.render([user(chat["prompt"])]), template)
        tokens = tokenizer.encode(chat["reply"])[:PREDICTED_TOKENS]
        yield NamedPassage(chat["id"], "chat", Passage(prompt, tokens), tokenizer.decode(tokens))


def _with_media(subject: Subject) -> Iterator[NamedPassage]:
    """Yield chats about execubench's own pictures or clip, for a model that takes those."""
    if not (subject.encoder and subject.chat_template):
        return
    from execubench.models.media.samples import drawing, rising_tone

    modality, tokenizer = subject.encoder.modality, subject.tokenizer
    for chat in picture_questions() if modality == "image" else [ABOUT_THE_TONE]:
        media = subject.media(modality, [drawing(chat["id"]) if modality == "image" else rising_tone()])["media"]
        text = subject.chat_template.render([user(chat["prompt"], media)])
        prompt = tokenizer.encode_chat(text, subject.chat_template)
        tokens = tokenizer.encode(chat["reply"])[:PREDICTED_TOKENS]
        yield NamedPassage(chat["id"], NOUNS[modality], Passage(prompt, tokens, media), tokenizer.decode(tokens))


def expectations_key(reference: Reference, passages: Sequence[Passage]) -> str:
    return sha256_json(
        [reference.identity, MEASUREMENT_VERSION, TOP_TOKENS, SAMPLED_TOKENS, [each.as_data() for each in passages]]
    )


def expectations(reference: Reference, passages: Sequence[Passage]) -> list[list[Expectation]]:
    """Return for each passage what the reference expects at each of its tokens.

    They are cut down to what a row can hold, computed once, and kept in the cache.
    """
    file = cache_dir("references") / f"{expectations_key(reference, passages)}.json"
    with suppress(OSError, ValueError, KeyError, TypeError):
        kept = json.loads(file.read_bytes())
        if kept["sha256"] == sha256_json(kept["passages"]):
            return list(kept["passages"])
    log.info("Running the reference, %s, on %d passages (once)", reference.name, len(passages))
    from numpy.random import RandomState

    random = RandomState(0)  # Its stream is frozen, so any numpy repeats it.
    found = [
        [_expectation(row, token, random) for row, token in zip(rows, passage.tokens, strict=True)]
        for rows, passage in zip(reference.logits(passages), passages, strict=True)
    ]
    write_text(file, json.dumps({"sha256": sha256_json(found), "passages": found}))
    return found


def _expectation(logits: Logits, token: int, random: "RandomState") -> Expectation:
    """Keep the likeliest tokens, and a sample of the others that is drawn by their probability."""
    import numpy as np
    from scipy.special import log_softmax

    values = np.asarray(logits, dtype=np.float64)
    if not np.isfinite(values.max()):
        raise ExecubenchError("The reference gives logits that are NaN or infinite. Check its weights.")
    log_probabilities = np.maximum(log_softmax(values), LOWEST)
    order = np.argsort(-log_probabilities, kind="stable")
    rest = order[TOP_TOKENS:]
    sampled = random.choice(rest, SAMPLED_TOKENS, p=np.exp(log_softmax(log_probabilities[rest])))
    watched = [*order[:TOP_TOKENS].tolist(), *sampled.tolist()]
    return {
        "own": round(float(log_probabilities[token]), DECIMALS),
        "watched": watched,
        "log_probabilities": log_probabilities[watched].round(DECIMALS).tolist(),
        "rest": float(np.exp(log_probabilities[rest]).sum()),
    }


class Divergence(NamedTuple):
    estimate: float
    lower_bound: float
    """With all other tokens taken as one. It rests on no sample."""


def divergence(expected: Mapping[str, Any], found: Sequence[float]) -> Divergence:
    """Return KL(reference, model) at one position. ``found`` has the model's log-probabilities of the watched tokens.

    The reference's likeliest tokens give their part of the sum exactly. The part of all the others is estimated,
    without bias, from a sample of them.
    """
    pairs = list(zip(expected["log_probabilities"], found, strict=True))
    top = pairs[:TOP_TOKENS]
    exact = sum(math.exp(theirs) * (theirs - ours) for theirs, ours in top)
    rest = expected["rest"]
    sampled = rest * fmean(theirs - ours for theirs, ours in pairs[TOP_TOKENS:])
    own_rest = max(1 - sum(math.exp(ours) for _, ours in top), RESOLUTION)
    as_one = rest * math.log(rest / own_rest) if rest else 0
    return Divergence(exact + sampled, exact + as_one)
