"""This module finds the tool call that each tool result answers."""

from collections import defaultdict, deque
from typing import Any, NamedTuple

from .messages import Message


class CallIndex(NamedTuple):
    message: int
    number: int  # among that message's calls


def calls_of(message: Message) -> list[dict[str, Any]]:
    calls: list[dict[str, Any]] = message.get("tool_calls", [])
    return calls


def pair_results(messages: list[Message]) -> dict[int, CallIndex]:
    """Maps the index of each result to its call, in the order of the results. A result with no call is left out."""
    answers = _by_id(messages)
    answered = set(answers.values())
    # A result whose id is missing or unknown takes the first open call of the latest reply, by its name if it has one.
    open_calls: dict[str | None, deque[CallIndex]] = defaultdict(deque)
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            if at and messages[at - 1]["role"] != "assistant":
                open_calls.clear()
            for number, call in enumerate(calls_of(message)):
                open_calls[None].append(CallIndex(at, number))
                open_calls[call["function"]["name"]].append(CallIndex(at, number))
        elif message["role"] == "tool" and at not in answers:
            name = str(message.get("name"))
            queue = open_calls[name if name in open_calls else None]
            while queue and queue[0] in answered:
                queue.popleft()
            if queue:
                answers[at] = queue[0]
                answered.add(queue[0])
    return dict(sorted(answers.items()))


def _by_id(messages: list[Message]) -> dict[int, CallIndex]:
    """Some services reuse an id in every turn, or for every call, so an id means the latest message that has it."""
    answers = {}
    latest: dict[str, deque[CallIndex]] = {}
    for at, message in enumerate(messages):
        own: dict[str, deque[CallIndex]] = defaultdict(deque)
        for number, call in enumerate(calls_of(message)):
            if call.get("id") not in (None, ""):
                own[str(call["id"])].append(CallIndex(at, number))
        latest |= own
        if message["role"] == "tool" and (queue := latest.get(str(message.get("tool_call_id", "")))):
            answers[at] = queue.popleft() if len(queue) > 1 else queue[0]
    return answers
