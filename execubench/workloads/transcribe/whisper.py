"""How a Whisper-style export is called: its two methods, and the tokens that steer its decoder."""

from dataclasses import dataclass

from execubench.errors import ExecubenchError, NotApplicableError
from execubench.models.tokenizer import Tokenizer
from execubench.pte.method import Method
from execubench.pte.program import Program

# Whisper's decoder has so many positions, whatever the export's cache holds.
MAX_POSITIONS = 448
ENGLISH = "en"
ENGLISH_ONLY_VOCABULARY = 51_864
# Whisper's own decoding rules these out, so that it writes no speaker tags, notes on sounds or music.
NON_SPEECH = [
    *'"#()*+/:;<=>@[\\]^_`{|}~「」『』',
    *"<< >> <<< >>> -- --- -( -[ (' (\" (( )) ((( ))) [[ ]] {{ }} ♪♪ ♪♪♪".split(),  # noqa: SIM905
]
# These, it rules out by their first token.
NON_SPEECH_STARTS = [" -", " '", *(space + sign for sign in "♩♪♫♬♭♮♯" for space in ("", " "))]


@dataclass(frozen=True)
class Whisper:
    encoder: Method
    decoder: Method
    positions: int
    prompt: list[int]
    end_token: int
    banned: list[int]
    banned_first: list[int]


def read_whisper(program: Program, tokenizer: Tokenizer, language: str) -> Whisper:
    encoder, decoder = find_methods(program)
    vocabulary = decoder.outputs[0].shape[-1]
    steering = ["startoftranscript", language, "transcribe", "notimestamps"]
    if vocabulary == ENGLISH_ONLY_VOCABULARY:
        if language != ENGLISH:
            raise NotApplicableError("The model knows only English. Use a multilingual one.")
        steering = ["startoftranscript", "notimestamps"]
    start = _special(tokenizer, steering[0])
    if start != (program.number("decoder_start_token_id") or start) or tokenizer.token(vocabulary) is not None:
        raise ExecubenchError(f"{tokenizer.name} is not this model's tokenizer. Pass its source's with --tokenizer.")
    if len(steering) > 2 and tokenizer.token_id(f"<|{language}|>") is None:
        raise ExecubenchError(f"The model has no language {language!r}. Give a code such as en, de or ja.")
    end_token = _special(tokenizer, "endoftext")
    return Whisper(
        encoder=encoder,
        decoder=decoder,
        positions=min(MAX_POSITIONS, decoder.kv_cache.tokens or MAX_POSITIONS) if decoder.kv_cache else MAX_POSITIONS,
        prompt=[_special(tokenizer, name) for name in steering],
        end_token=end_token,
        # All that follow the end token steer the decoder, or are timestamps.
        banned=[*non_speech_tokens(tokenizer), *range(end_token + 1, vocabulary)],
        banned_first=[*tokenizer.encode(" "), end_token],
    )


def find_methods(program: Program) -> tuple[Method, Method]:
    """Return the encoder and the decoder, which are known by their signatures."""
    for encoder in filter(_is_encoder, program.methods.values()):
        for decoder in program.methods.values():
            if _is_decoder_of(decoder, encoder):
                return encoder, decoder
    raise NotApplicableError(
        "The model has no encoder of a spectrogram with a decoder of one token, that encoder's output and a position. "
        "Export it with `optimum-cli export executorch --task automatic-speech-recognition`."
    )


def non_speech_tokens(tokenizer: Tokenizer) -> list[int]:
    spellings = (tokenizer.encode(space + sign) for sign in NON_SPEECH for space in ("", " "))
    whole = {tokens[0] for tokens in spellings if len(tokens) == 1}
    return sorted(whole | {tokenizer.encode(text)[0] for text in NON_SPEECH_STARTS})


def _is_encoder(method: Method) -> bool:
    if len(method.inputs) != 1 or not method.outputs:
        return False
    (features,) = method.inputs
    return "float" in str(features.dtype) and len(features.shape) == 3 and features.shape[0] == 1


def _is_decoder_of(method: Method, encoder: Method) -> bool:
    if len(method.inputs) != 3 or not method.outputs:
        return False
    token, context, position = method.inputs
    takes_integers = {token.dtype, position.dtype} <= {"int32", "int64"}
    return takes_integers and (context.dtype, context.shape) == (encoder.outputs[0].dtype, encoder.outputs[0].shape)


def _special(tokenizer: Tokenizer, name: str) -> int:
    token = tokenizer.token_id(f"<|{name}|>")
    if token is None:
        raise ExecubenchError(f"{tokenizer.name} lacks Whisper's <|{name}|>. Pass the source's with --tokenizer.")
    return token
