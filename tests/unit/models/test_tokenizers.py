"""Each kind of tokenizer file. The SentencePiece and Tekken ones are Mistral's own, from its library."""

import base64
import io
import json
import shutil
from contextlib import nullcontext
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.protocol.instruct.messages import UserMessage
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer as HuggingFaceTokenizer
from tokenizers.models import WordLevel

from execubench.errors import ExecubenchError
from execubench.models.chat_template import ChatTemplate
from execubench.models.resolve import resolve_model
from execubench.models.tokenizer import TextStream, Tokenizer
from execubench.pte.llm import llm_metadata
from execubench.pte.program import read_program
from execubench.schemas.plan import ModelEntry
from execubench.workloads.speed import cut_prompt
from tests.support import EXPORTS, TINY, copy_of_tiny
from tests.support.local_runs import cells_of

MISTRAL = Path(str(files("mistral_common") / "data"))
REAL = {
    "SentencePiece": MISTRAL / "mistral_instruct_tokenizer_240323.model.v3",
    "Tekken": MISTRAL / "tekken_240718.json",
}
SPEED = {"name": "speed", "prompt_tokens": 24, "steps": 4, "rows": 1}


def write_ranks(path, count=303, line_end="\n"):
    pieces = [bytes([each]) for each in range(256)] + [b" " + bytes([65 + each]) for each in range(count - 256)]
    lines = (f"{base64.b64encode(piece).decode()} {rank}{line_end}" for rank, piece in enumerate(pieces))
    path.write_text("".join(lines), newline="")
    return path


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    ranks = write_ranks(tmp_path_factory.mktemp("ranks") / "tokenizer.model", line_end="\r\n")
    return {kind: Tokenizer(path) for kind, path in {**REAL, "tiktoken": ranks}.items()}


def test_each_is_known_by_what_it_holds(tokenizers):
    assert [each.kind for each in tokenizers.values()] == list(tokenizers)


@pytest.mark.parametrize("kind", REAL)
def test_a_rendered_chat_gives_the_tokens_of_mistrals_own_encoder(tokenizers, kind):
    question = "Wie heißt 東京 🦜 in 2024?"
    request = ChatCompletionRequest(messages=[UserMessage(content=question)])
    expected = MistralTokenizer.from_file(str(REAL[kind])).encode_chat_completion(request).tokens
    assert tokenizers[kind].encode(f"<s>[INST]{question}[/INST]") == expected


@pytest.mark.parametrize("kind", [*REAL, "tiktoken"])
@given(st.text("ab Z9,é東🦜\n").map("A{}.".format))
def test_text_survives_encoding_and_streaming(tokenizers, kind, text):
    tokenizer = tokenizers[kind]
    tokens = tokenizer.encode(text)
    stream = TextStream(tokenizer)
    ends = tokenizer.token_ends(text)
    assert "".join(map(stream.add, tokens)) + stream.finish() == text
    assert len(ends) == len(tokens)
    assert ends == sorted(ends)
    assert ends[-1] == len(text)


@pytest.mark.parametrize("kind", [*REAL, "tiktoken"])
def test_a_raw_prompt_has_one_start_token_and_can_be_cut_to_length(tokenizers, kind):
    tokenizer = tokenizers[kind]
    prompt = cut_prompt("Light falls on the wall in a band of colours. ", 37, tokenizer)
    assert len(tokenizer.encode_raw(prompt)) == len(tokenizer.encode(prompt)) + 1 == 37
    assert tokenizer.encode(tokenizer.with_start(prompt)) == tokenizer.encode_raw(prompt)


def test_a_reply_ends_at_the_token_that_the_template_puts_after_one(tokenizers):
    tokenizer = tokenizers["tiktoken"]
    model = llm_metadata(read_program(EXPORTS / "qualcomm-llama-static.pte"), "m")
    template = ChatTemplate("{% for each in messages %}{{ each.content }}<|eot_id|>{% endfor %}")
    assert list(map(tokenizer.token, tokenizer.end_ids(model, template))) == ["<|eot_id|>"]
    assert list(map(tokenizer.token, tokenizer.end_ids(model, None))) == ["<|end_of_text|>"]


@pytest.fixture(scope="module")
def with_own_pieces(tmp_path_factory):
    """A SentencePiece model with user-defined pieces. Like Gemma's, they include white space."""
    proto = io.BytesIO()
    pieces = ["x" * 200, "\n", "###", "<|im_end|>", "<end_of_turn>"]
    settings = {"model_type": "char", "normalization_rule_name": "identity", "minloglevel": 2, "num_threads": 1}
    text = iter(["Ready? Yes. Go."])
    SentencePieceTrainer.train(sentence_iterator=text, model_writer=proto, user_defined_symbols=pieces, **settings)
    file = tmp_path_factory.mktemp("pieces") / "tokenizer.model"
    file.write_bytes(proto.getvalue())
    return Tokenizer(file), SentencePieceProcessor(model_proto=proto.getvalue())


@pytest.mark.parametrize(
    ("after_reply", "eos_token", "ends"),
    [
        ("<|im_end|>\n", "</s>", {"</s>", "<|im_end|>"}),
        ("\n<end_of_turn>", "</s>", {"</s>", "<end_of_turn>"}),
        ("\n", "<|im_end|>", {"</s>", "<|im_end|>"}),
        ("\nGo", "<absent>", {"</s>"}),
        ("\n### ", "</s>", {"</s>"}),
        ("\N{SNOWMAN}", "</s>", {"</s>"}),
    ],
)
def test_a_user_defined_piece_ends_a_turn(with_own_pieces, after_reply, eos_token, ends):
    tokenizer, own = with_own_pieces
    source = "{% for each in messages %}{{ each.content + after }}{% endfor %}"
    template = ChatTemplate(source, {"eos_token": eos_token, "after": after_reply})
    assert set(map(tokenizer.token, tokenizer.end_ids(SimpleNamespace(eos_ids={own.eos_id()}), template))) == ends
    assert tokenizer.encode(f"Yes{after_reply}Go") == own.encode(f"Yes{after_reply}Go")


def test_a_model_may_state_a_user_defined_piece_as_its_end_but_no_ordinary_one(with_own_pieces):
    tokenizer, own = with_own_pieces
    tokenizer.check_end_tokens(SimpleNamespace(eos_ids={own.piece_to_id("<|im_end|>")}), "model.pte")
    with pytest.raises(ExecubenchError, match="no special token"):
        tokenizer.check_end_tokens(SimpleNamespace(eos_ids={own.piece_to_id("Y")}), "model.pte")


def test_a_template_whose_end_of_turn_the_pieces_lack_is_not_used(cases, tmp_path):
    folder = shutil.copytree(cases / "kinds/sentencepiece-end-of-turn", tmp_path / "model")
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("<|im_end|>", "<|end|>"))
    model = resolve_model(ModelEntry(model=str(folder / "model.pte")), None, None)
    assert model.files.chat_template is None
    assert "ends a turn with <|end|>, which tokenizer.model lacks" in str(model.template_error)


@pytest.mark.integration
def test_a_sentencepiece_model_stops_at_its_end_of_turn(plain_cli, cases):
    folder = cases / "kinds/sentencepiece-end-of-turn"
    said = plain_cli("host", "run", folder / "model.pte", "--prompt", "Name a colour.", "--threads", 1).stdout
    assert said.strip() == json.loads((folder / "expected.json").read_bytes())["expected"]["reply"]


@pytest.mark.integration
def test_a_tokenizer_model_beside_the_model_is_used(store, tmp_path):
    pte = copy_of_tiny(tmp_path / "model", leave_out=["tokenizer*"])
    write_ranks(pte.with_name("tokenizer.model"))
    assert cells_of(store, pte, [SPEED])[0].state == "measured"


@pytest.mark.integration
def test_a_model_without_a_tokenizer_still_runs_as_tensors(store, tmp_path):
    pte = shutil.copy(EXPORTS / "optimum-gemma3-default.pte", tmp_path)
    tensor, speed = cells_of(store, pte, [SPEED, {"name": "tensor", "rows": 1}])
    assert tensor.state == "measured"
    assert "No tokenizer.json, tokenizer.model or tekken.json" in speed.reason


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tekken.json", b'{"config": {"version": "v3"}, "vocab": []}', "is a Tekken tokenizer that can't be used"),
        ("tokenizer.model", REAL["SentencePiece"].read_bytes()[:5000], "is a SentencePiece tokenizer that can't be"),
        ("tokenizer.model", b"AA== 0\nAQ== 1\n", "is a tiktoken tokenizer .* ranks are missing"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer.bin", b"\x00\x7d\x00\x00", "llama2.c's format"),
    ],
    ids=range(5),
)
def test_a_file_that_can_not_be_used_is_named_for_what_it_is(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ExecubenchError, match=message):
        Tokenizer(tmp_path / name)


@pytest.mark.integration
def test_the_cases(cases, store):
    folder = cases / "tokenizers"
    assert (
        cells_of(store, {"model": str(TINY), "tokenizer": str(folder / "tiktoken.model")}, [SPEED])[0].state
        == "measured"
    )
    for name, kind in (("tekken.json", "Tekken"), ("tokenizer.model.v1", "SentencePiece")):
        (cell,) = cells_of(store, {"model": str(TINY), "tokenizer": str(folder / name)}, [SPEED])
        assert kind in cell.reason


@pytest.mark.parametrize(("tokens", "rows", "fits"), [(125_017, 128_000, True), (100_277, 128_000, False)])
def test_a_large_model_may_be_padded_by_a_share(tmp_path, tokens, rows, fits):
    words = WordLevel({f"w{number}": number for number in range(tokens)}, "w0")
    HuggingFaceTokenizer(words).save(str(tmp_path / "tokenizer.json"))
    with nullcontext() if fits else pytest.raises(ExecubenchError, match="wrong tokenizer"):
        Tokenizer(tmp_path / "tokenizer.json").check_size(SimpleNamespace(vocabulary=rows), "LFM2.5-2.6B.pte")
