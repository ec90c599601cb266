"""Reads a reply: the answer that follows its reasoning, and the numbers in it, by value."""

import re
import unicodedata
from fractions import Fraction

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"

# A character of a word, in the scripts that put spaces after words: not Thai, kana, Han or Hangul.
WORD = r"[^\W_\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]"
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
    """Return what follows the reasoning, without the blank lines between; a reply with none is left untouched.

    Some templates open the block in the prompt, so the reply has only its end. A block that the cap cut short
    leaves no answer.
    """
    _, closed, answer = reply.partition(THINK_CLOSE)
    if closed:
        return answer.lstrip()
    return "" if reply.lstrip().startswith(THINK_OPEN) else reply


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
