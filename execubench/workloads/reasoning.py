"""Separates a reply's answer from the reasoning before it."""

OPEN = "<think>"
CLOSE = "</think>"


def answer_of(reply: str) -> str:
    """Return what follows the reasoning, without the blank lines between; a reply with none is left untouched.

    Some templates open the block in the prompt, so the reply has only its end. A block that the cap cut short
    leaves no answer.
    """
    _, closed, answer = reply.partition(CLOSE)
    if closed:
        return answer.lstrip()
    return "" if reply.lstrip().startswith(OPEN) else reply
