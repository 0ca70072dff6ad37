"""This module tells reasoning that a client sent back inside a message's content from text that mentions its markers.

A chat template cuts the content at any closing marker, so taking a mention for reasoning would lose visible text.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ..jobs.replies.formats import Reasoning


class Parts(NamedTuple):
    """Together these make up the content. A marker that the content lacks is empty."""

    opening: str = ""
    thought: str = ""
    closing: str = ""
    answer: str = ""


def split_reasoning(content: str, reasonings: Iterable[Reasoning], opened: Reasoning | None, goes_on: bool) -> Parts:
    """`opened` is the reasoning that the template opens, whose opening marker is therefore not in a reply.

    `goes_on` says that calls or more text follow the content, so that it need not have an answer of its own.
    """
    for opening, closing in reasonings:
        if content.lstrip().startswith(opening):
            start = content.index(opening) + len(opening)
            return Parts(content[:start], *content[start:].partition(closing))
    if opened:
        thought, closing, answer = content.partition(opened.closing)
        if closing and (goes_on or answer.strip()) and not _is_mention(thought, answer, opened):
            return Parts("", thought, closing, answer)
    return Parts(answer=content)


def _is_mention(before: str, after: str, reasoning: Reasoning) -> bool:
    """A model sets a real closing marker on its own line, or right between two texts. A mention is like a word."""
    is_in_sentence = before.endswith((" ", "\t")) or after.startswith(tuple(" \t.,;:!?)]"))
    is_quoted = before[-1:] + after[:1] in ('""', "''", "**", "“”") or before.count("`") % 2 == 1
    return is_in_sentence or is_quoted or reasoning.opening in before
