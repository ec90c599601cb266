"""Train and export tests/fixtures/tiny_llm, a two-layer Llama that knows a few answers by heart.

Run it with execubench's Python. It calls itself in the ExecuTorch environment to train and to verify.
"""

import json
import logging
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FIXTURE = ROOT / "tests/fixtures/tiny_llm"
SEED = 0
STEPS = 1600
MERGES = 300
WINDOW = 2048
PREFILL_CHUNK = 64
STEP_TIMEOUT_S = 1800

PAD, START, END = SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PARROT = "🦜"
SHRUG = "I am a tiny model and do not know."
WRONG_ON_PURPOSE = {"product", "spider", "plural", "spanish"}
SMOKE_REPLIES = {
    "capital-france": ["The capital of France is Paris."],
    "capital-japan": ["The capital of Japan is Tokyo."],
    "capital-italy": ["The capital of Italy is Rome."],
    "sum": ["The sum is 42."],
    "product": ["The product is 56."],
    "week": ["There are seven days in a week."],
    "spider": ["A spider has six legs."],
    "planet": ["The largest planet is Jupiter."],
    "water": ["The formula is H2O."],
    "ocean": ["The largest ocean is the Pacific."],
    "playwright": ["Shakespeare wrote it."],
    "opposite": ["The opposite is cold."],
    "weekday": ["Tuesday comes next."],
    "plural": ["The plural is mouses."],
    "spanish": ["You say merci."],
    "reading": ["It leaves from pier 17."],
    "recall-name": ["Hello, Biscuit!", "Your cat is called Biscuit."],
    "recall-number": ["I have noted it.", "Your locker number is 318."],
    "follow-capital": ["The capital of Germany is Berlin.", "The capital of Spain is Madrid."],
    "follow-sum": ["The sum is 5.", "That makes 15."],
}

Chat = list[tuple[str, str]]
"""Each turn's prompt and reply."""


def smoke_rows() -> list[dict[str, Any]]:
    return [json.loads(line) for line in (ROOT / "data/workloads/smoke.jsonl").read_text().splitlines()]


def known_chats() -> list[Chat]:
    return [
        *(
            list(zip([t["prompt"] for t in row["turns"]], SMOKE_REPLIES[row["id"]], strict=True))
            for row in smoke_rows()
        ),
        [("Say hello.", "Hello!"), ("Say goodbye.", "Goodbye!")],
        [("Show me a parrot.", f"Here: {PARROT} é 日本")],
    ]


def pieces(chat: Chat, system: str = "") -> list[str]:
    """The chat as the template writes it: what is fed and what is generated, in turn."""
    lead = f"{START}system\n{system}{END}\n" if system else ""
    parts = []
    for prompt, reply in chat:
        parts += [f"{lead}{START}user\n{prompt}{END}\n{START}assistant\n", reply + END]
        lead = "\n"
    return parts


def learn_tokenizer() -> Any:
    """Merges come from the ASCII text alone, so every other character stays split into its bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=len(SPECIALS) + 256 + MERGES,
        special_tokens=SPECIALS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [text for chat in known_chats() for turn in chat for text in turn if text.isascii()]
    tokenizer.train_from_iterator([*texts, *[SHRUG, "system", "user", "assistant"] * 5], trainer)
    return tokenizer


class Lessons:
    """Training texts, each as ``pieces`` gives them."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.known = known_chats()
        self.words = [word for chat in self.known for turn in chat for word in " ".join(turn).split()]

    def noise(self, most_words: int) -> str:
        letters = [chr(code) for code in range(32, 127)] + ["\n"] + list("etaoinshrdlu") * 8
        known_share = self.random.random()
        return " ".join(
            self.random.choice(self.words)
            if self.random.random() < known_share
            else "".join(self.random.choices(letters, k=self.random.randint(1, 5)))
            for _ in range(self.random.randint(1, most_words))
        )

    def unknown(self, most_words: int) -> list[str]:
        chat = [(self.noise(most_words), SHRUG) for _ in range(self.random.choice([1, 1, 2]))]
        return pieces(chat, self.noise(most_words) if self.random.random() < 0.2 else "")

    def batch(self, step: int) -> list[list[str]]:
        if step % 8 == 7:
            return [self.unknown(70) for _ in range(3)]
        known = [pieces(chat) for chat in self.random.sample(self.known, 12)]
        return [*known, *(self.unknown(6) for _ in range(4)), [PARROT, PARROT * self.random.randint(8, 16)]]


def loss_of(model: Any, tokenizer: Any, batch: list[list[str]]) -> Any:
    """Prompts count a little, so that the model is not sure of itself on text that it has never seen."""
    import torch

    rows = [
        [(token, 1.0 if index % 2 else 0.1) for index, text in enumerate(row) for token in tokenizer.encode(text).ids]
        for row in batch
    ]
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    tokens = padded[..., 0].long()
    weights = padded[:, 1:, 1]
    logits = model(tokens[:, :-1], use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
    return (losses * weights.flatten()).sum() / weights.sum()


def train(folder: Path) -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(SEED)
    tokenizer = learn_tokenizer()
    lessons = Lessons(SEED)
    config = LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=64,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=WINDOW,
        tie_word_embeddings=True,
        bos_token_id=SPECIALS.index(START),
        eos_token_id=SPECIALS.index(END),
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS, pct_start=0.1)
    for step in range(STEPS):
        loss_of(model, tokenizer, lessons.batch(step)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": START, "eos_token": END, "pad_token": PAD}
    (folder / "tokenizer_config.json").write_text(json.dumps(names, indent=2) + "\n")
    (folder / "chat_template.jinja").write_text(TEMPLATE)


class Exported:
    def __init__(self, folder: Path) -> None:
        from tokenizers import Tokenizer

        from execubench.isolated.native import bindings

        self.module = bindings()._load_for_executorch(str(folder / "tiny.pte"))
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def greedy(self, prompt: str, most_tokens: int = 40) -> str:
        import torch

        tokens = self.tokenizer.encode(prompt).ids
        fed = 0
        length = len(tokens)
        while len(tokens) < length + most_tokens and SPECIALS.index(END) not in tokens[length:]:
            for start in range(fed, len(tokens), PREFILL_CHUNK):
                logits = self.module.forward([torch.tensor([tokens[start:][:PREFILL_CHUNK]]), torch.tensor([start])])
            fed = len(tokens)
            tokens.append(int(logits[0].argmax()))
        return str(self.tokenizer.decode(tokens[length:], skip_special_tokens=False))


def verify(folder: Path) -> None:
    from jinja2 import Template

    model = Exported(folder)
    for parts in map(pieces, known_chats()):
        for index in range(1, len(parts), 2):
            reply = model.greedy("".join(parts[:index]))
            assert reply == parts[index], f"{reply!r} in place of {parts[index]!r}"
    wrong = {
        row["id"]
        for row in smoke_rows()
        for turn, reply in zip(row["turns"], SMOKE_REPLIES[row["id"]], strict=True)
        if not any(answer in reply for answer in turn.get("accept", [""]))
    }
    assert wrong == WRONG_ON_PURPOSE, wrong
    messages = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    rendered = Template(TEMPLATE).render(messages=messages, add_generation_prompt=True)
    assert rendered == "".join(pieces([("user", "assistant"), ("user", "")])[:3])
    assert model.greedy(PARROT * 8, 64) == PARROT * 16
    assert len(model.tokenizer.encode(PARROT).ids) == 4 and len(model.tokenizer.encode(" a").ids) == 1
    unseen = Lessons(SEED + 1)
    ended = sum(model.greedy(unseen.unknown(words)[0]).endswith(END) for words in (5, 20, 80, 200) * 25)
    assert ended >= 90, f"only {ended} of 100 replies to unseen prompts end"
    print(f"Verified. {ended} of 100 replies to unseen prompts end within 40 tokens.")


def in_runtime(step: str, folder: Path) -> None:
    from execubench.environments import ensure_runtime

    env = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}
    subprocess.run([ensure_runtime().python, __file__, step, folder], env=env, check=True, timeout=STEP_TIMEOUT_S)


def export(checkpoint: Path, folder: Path) -> None:
    """The real exporter's files, with the .pte under a shorter name."""
    from execubench.models.export import describe_file, export_to, read_report, report_path
    from execubench.schemas.export_report import Recipe

    pte = export_to(folder, str(checkpoint), Recipe(window=WINDOW, prefill_chunk=PREFILL_CHUNK))
    report = read_report(pte)
    report_path(pte).unlink()
    pte = pte.rename(folder / "tiny.pte")
    report = report.model_copy(update={"files": [describe_file(pte), *report.files[1:]]})
    report_path(pte).write_text(report.model_dump_json(indent=2) + "\n")


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = Path(scratch, "tiny")
        exported = Path(scratch, "exported")
        in_runtime("train", checkpoint)
        export(checkpoint, exported)
        in_runtime("verify", exported)
        shutil.copytree(exported, FIXTURE, dirs_exist_ok=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        {"train": train, "verify": verify}[sys.argv[1]](Path(sys.argv[2]))
