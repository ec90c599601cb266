"""The fidelity workload."""

from collections.abc import Sequence
from pathlib import Path

from execubench.engines.base import Score
from execubench.errors import NotApplicableError
from execubench.models.reference import require_same_vocabulary
from execubench.schemas.plan import WorkloadEntry
from execubench.schemas.request import ScoredToken
from execubench.schemas.workload import Bucket, DatasetIdentity, Ineligible, Row, WorkloadSpec
from execubench.workloads.base import (
    Conversation,
    ScoreDefinition,
    Session,
    Subject,
    Tally,
    Unscored,
    Verdict,
    Workload,
)
from execubench.workloads.fidelity.divergence import SAMPLED_TOKENS, TOP_TOKENS, divergence
from execubench.workloads.fidelity.passages import all_passages
from execubench.workloads.selection import first_rows, new_bucket

NAME = "fidelity"
BUCKET = "all"
# Where each range of positions starts.
POSITION_RANGES = (0, 32, 128, 512)
QUOTED_CHARACTERS = 80


class Fidelity(Workload):
    modality = "tokens"
    tensor_counterpart = "tensor-fidelity"
    needs_reference = True
    settings = frozenset({"max_kl"})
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
        # It needs numpy, which a test host lacks.
        from execubench.workloads.fidelity.expectations import expectations, expectations_key

        reference = subject.reference()
        named = all_passages(subject.tokenizer, subject.template_if_any())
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
                data={**vars(each.passage), "kind": each.kind, "text": each.text, "expected": expected},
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
        watched = [each["watched"] for each in row.data["expected"]]
        session.ask(Score(row.data["prompt"], row.data["tokens"], top=1, watched=watched))

    def grade(self, conversations: Sequence[Conversation], data_dir: Path | None) -> list[Verdict]:
        failed = Verdict(dict.fromkeys(self.scores, Unscored("No request succeeded.")))
        verdicts = []
        for conversation in conversations:
            scored = conversation.exchanges[0].scored if conversation.exchanges else None
            verdicts.append(_verdict(conversation.row, scored) if scored else failed)
        return verdicts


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
        for part in ("decode" if index else "prefill", _range_of(len(row.data["prompt"]) + index)):
            parts.setdefault(part, []).append(estimate)
    scores |= {f"kl_nats:{part}": _mean_kl(values) for part, values in parts.items()}
    quoted = " ".join(row.data["text"].split())[:QUOTED_CHARACTERS]
    return Verdict(scores, f'{max(sum(estimates), 0) / count:.2g} nats in "{quoted}"')


def _mean_kl(values: Sequence[float]) -> Tally:
    """Rounding can leave the sum for two equal models a little below zero."""
    return Tally(max(sum(values), 0), len(values))


def _range_of(position: int) -> str:
    start = max(each for each in POSITION_RANGES if each <= position)
    return f"from position {start}"
