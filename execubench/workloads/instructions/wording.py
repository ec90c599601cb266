"""IFEval's instructions in words, for the report."""

from collections import defaultdict
from collections.abc import Sequence

from execubench.workloads.instructions.checks import Instruction

WORDING = {
    "change_case:capital_word_frequency": "have {capital_relation} {capital_frequency} words in capitals",
    "change_case:english_capital": "be in English, all in capitals",
    "change_case:english_lowercase": "be in English, all in lower case",
    "combination:repeat_prompt": "start by repeating the request",
    "combination:two_responses": "give two different answers, with ****** between them",
    "detectable_content:number_placeholders": "have at least {num_placeholders} placeholders in square brackets",
    "detectable_content:postscript": "have a postscript that starts with {postscript_marker}",
    "detectable_format:constrained_response": 'say "My answer is yes.", "My answer is no." or "My answer is maybe."',
    "detectable_format:json_format": "be JSON and nothing else",
    "detectable_format:multiple_sections": "have at least {num_sections} sections, as in {section_spliter} 1",
    "detectable_format:number_bullet_lists": "have exactly {num_bullets} bullet points",
    "detectable_format:number_highlighted_sections": "have at least {num_highlights} parts between asterisks",
    "detectable_format:title": "have a title in double angle brackets",
    "keywords:existence": "use the words {keywords}",
    "keywords:forbidden_words": "avoid the words {forbidden_words}",
    "keywords:frequency": 'use "{keyword}" {relation} {frequency} times',
    "keywords:letter_frequency": 'use the letter "{letter}" {let_relation} {let_frequency} times',
    "language:response_language": "be in the language with the code {language}",
    "length_constraints:nth_paragraph_first_word": (
        'have {num_paragraphs} paragraphs, of which number {nth_paragraph} starts with "{first_word}"'
    ),
    "length_constraints:number_paragraphs": "have {num_paragraphs} paragraphs, with *** between them",
    "length_constraints:number_sentences": "have {relation} {num_sentences} sentences",
    "length_constraints:number_words": "have {relation} {num_words} words",
    "punctuation:no_comma": "have no comma",
    "startend:end_checker": 'end with "{end_phrase}"',
    "startend:quotation": "be in double quotes",
}


def in_words(instruction: Instruction) -> str:
    return f"It must {_wording(instruction)}"


def what_was_missed(instructions: Sequence[Instruction], detail: str) -> str | None:
    """Say which instructions a verdict's detail names. It does not say which of two of one kind."""
    missed = detail.partition("missed ")[2].split(", ")
    by_kind = defaultdict(list)
    for each in instructions:
        by_kind[each["id"]].append(_wording(each))
    said = [" or does not ".join(wordings) for kind, wordings in by_kind.items() if kind in missed]
    return f"The reply does not {', and does not '.join(said)}.".replace("does not be ", "is not ") if said else None


def _wording(instruction: Instruction) -> str:
    given = instruction["kwargs"].items()
    values = {name: ", ".join(map(str, value)) if isinstance(value, list) else value for name, value in given}
    return WORDING.get(instruction["id"], "follow another instruction").format_map(defaultdict(lambda: "?", values))
