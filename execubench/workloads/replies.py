"""Reads a reply: the answer apart from its reasoning, whoever opened that, and the numbers in it, by value."""

import re
import unicodedata
from fractions import Fraction

from execubench.schemas.request import Exchange

CLOSING_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",  # Mistral
    "<thought>": "</thought>",  # EXAONE Deep
    "<|channel>thought": "<channel|>",  # Gemma 4
    "<thinking>": "</thinking>",
}
CLOSING = re.compile(rf"(?:{'|'.join(map(re.escape, CLOSING_TAGS.values()))})\s*")
BLOCK = "|".join(rf"{re.escape(tag)}.*?(?:{re.escape(end)}|\Z)" for tag, end in CLOSING_TAGS.items())
# In the middle of a line, a tag is only spoken of.
BLOCKS = re.compile(rf"(?:\A\s*+|^[ \t]*+)(?:(?:{BLOCK})\s*+)+", re.DOTALL | re.MULTILINE)

# A character of a word, in the scripts that put spaces after words: not Thai, kana, Han or Hangul.
# The vowel signs of India's scripts are no letters to \w.
WORD = r"(?:[^\W_\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]|[\u0900-\u0963\u0966-\u0dff])"
MINUS = r"(?:(?<![\w)])-)?"
DIGITS = r"[0-9]+(?:,[0-9]{3}(?![0-9]))*(?:\.[0-9]+)?"
DECIMAL = MINUS + DIGITS
# With any whole number before it. A second slash makes it a date.
FRACTION = r"(?<![0-9]/)(?:[0-9]{1,9} )?[0-9]{1,9}/[1-9][0-9]{0,8}(?![0-9]|[/.,][0-9])"
LEADING_POINT = r"(?<![\w.)])\.[0-9]+"
NUMBER = rf"{MINUS}(?:{FRACTION}|{DIGITS}|{LEADING_POINT})"
MAX_CHARACTERS = 1000

THOUSANDS_MARK = re.compile(r"(?<=[0-9])(?:\{,\}|,\\!|\\,|[\u2009\u202f]) ?(?=[0-9]{3}(?![0-9]))")
LATEX_FRACTION = re.compile(r"([0-9]?)\\[dt]?frac\{([0-9]+)\}\{([0-9]+)\}")
VULGAR_FRACTION = re.compile("([0-9]?)([¼-¾⅐-⅞])")
CURRENCY = r"(?:\\?\$|[€£¥₹])"
SIGN_BEFORE_CURRENCY = re.compile(rf"(?<![\w)])-({CURRENCY})(?=\.?[0-9])")
DASH_AS_SIGN = re.compile(rf"(?<![\w)])[\u2212\u2013](?={CURRENCY}?\.?[0-9])")


def answer_of(reply: str) -> str:
    """Return what is outside the reasoning, less the white space after it. A reply with none is left untouched.

    All before a closing tag that nothing opened is reasoning, and so is all after an opening tag that nothing closes.
    """
    block, closing = BLOCKS.search(reply), CLOSING.search(reply)
    if closing and not (block and block.start() < closing.start()):
        reply = reply[closing.end() :]
    return BLOCKS.sub("", reply)


def is_only_reasoning(reply: str) -> bool:
    return bool(reply.strip()) and not answer_of(reply).strip()


def whole_reply(exchange: Exchange) -> str:
    """Return a reply with the tag by which its prompt opened the reasoning, if it did."""
    return _open_tag(exchange) + exchange.reply


def in_history(reply: str) -> str:
    """Return a reply as later questions see it: without reasoning, as models are trained. Some refuse an empty one."""
    return answer_of(reply) or " "


def _open_tag(exchange: Exchange) -> str:
    """Look only at what the template put after the last message, since a message may speak of a tag."""
    if not exchange.messages or not exchange.prompt:
        return ""
    prompt = exchange.prompt.rstrip()
    last = str(exchange.messages[-1].get("content") or "").strip()
    added = prompt.rpartition(last)[2] if last and last in prompt else ""
    for tag, end in CLOSING_TAGS.items():
        if prompt.endswith(tag) and (added or not last.endswith(tag)):
            return tag
        # Some templates write the reasoning's first words too. After a space, a tag is part of an instruction.
        before, found, after = added.rpartition(tag)
        if found and end not in after and not before.endswith(" "):
            return tag
    return ""


def stated_number(text: str) -> Fraction | None:
    """Return the first marked or boxed number, or else the last one."""
    text = _plain(text)
    # A marker whose line holds one number and no words before it; "#### 1. Add" is a Markdown heading.
    marked = rf"(?:####|\\boxed\{{)[ \t$*\\]*({NUMBER})(?![0-9]|[.,][0-9]|[.):][ \t*]+\w)"
    candidates = re.findall(marked, text)[:1] or re.findall(NUMBER, text)[-1:]
    return _value(candidates[0]) if candidates else None


def numbers_in(text: str) -> list[Fraction | None]:
    """Return the numbers that stand by themselves, and so not the 5 of `A5` or of `1.2.5`."""
    return list(map(_value, re.findall(rf"(?<!{WORD})(?<!\.)(?>{NUMBER})(?!\.[0-9])", _plain(text))))


def as_number(text: str) -> Fraction | None:
    """Read a whole text as a number. A leading zero makes it a code, such as 007."""
    text = re.sub(f"^{CURRENCY}", "", _plain(text))
    is_number = re.fullmatch(NUMBER, text) and not re.match(r"-?0[0-9]", text)
    return _value(text) if is_number else None


def _plain(text: str) -> str:
    """Write LaTeX and typographic numbers in ASCII, with the sign next to the digits."""
    text = THOUSANDS_MARK.sub(",", text)
    text = LATEX_FRACTION.sub(lambda found: f"{found[1]} {found[2]}/{found[3]}".lstrip(), text)
    text = VULGAR_FRACTION.sub(lambda found: f"{found[1]} {_with_slash(found[2])}".lstrip(), text)
    text = DASH_AS_SIGN.sub("-", text)
    return SIGN_BEFORE_CURRENCY.sub(r"\1-", text)


def _with_slash(fraction: str) -> str:
    return unicodedata.normalize("NFKC", fraction).replace("\N{FRACTION SLASH}", "/")


def _value(number: str) -> Fraction | None:
    if len(number) > MAX_CHARACTERS:
        return None
    size = sum(map(Fraction, number.lstrip("-").replace(",", "").split()), Fraction())
    return -size if number.startswith("-") else size
