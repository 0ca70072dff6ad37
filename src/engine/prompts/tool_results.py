"""This module finds the call that each tool result answers, and fits their order and ids to a chat template."""

import hashlib
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from .forms import Form
from .messages import Message, calls_of

_NO_RESULT = "(no result)"
_ID_LENGTH = 9  # Mistral's templates refuse any other
_ID_FORMS = Form.NAME_OUTSIDE_ID | Form.FOREIGN_ID | Form.NO_ID


class CallIndex(NamedTuple):
    message: int
    number: int  # among that message's calls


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


def fit_results(messages: list[Message], lacks: Form) -> list[Message]:
    answers = pair_results(messages)
    if Form.RESULT_WITHOUT_CALL in lacks:
        messages = [
            result_as_text(message) if message["role"] == "tool" and at not in answers else message
            for at, message in enumerate(messages)
        ]
    if lacks & _ID_FORMS:
        messages = _fit_ids(messages, lacks)
    messages = list(messages)
    for at, index in answers.items():
        messages[at] = _answering(calls_of(messages[index.message])[index.number], messages[at], lacks)
    if _is_in_order(messages, answers) and not lacks & _forms_of_calls(messages, answers):
        return messages
    return list(_group_results(messages, answers, lacks))


def result_as_text(result: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def missing_result(call: dict[str, Any]) -> Message:
    return {"role": "tool", "tool_call_id": call.get("id", ""), "content": _NO_RESULT}


def _fit_ids(messages: list[Message], lacks: Form) -> list[Message]:
    """Replaces the ids that the template can't use. A new id depends only on earlier messages, so caching holds."""
    numbers = itertools.count()

    def fit(call: dict[str, Any], taken: set[str]) -> dict[str, Any]:
        given, number = call.get("id"), next(numbers)
        is_usable = isinstance(given, str) and given and given not in taken
        taken.add(given := str(given))
        if Form.NAME_OUTSIDE_ID in lacks:  # Kimi's spelling
            named = f"functions.{call['function']['name']}:"
            return call if is_usable and given.startswith(named) else call | {"id": f"{named}{number}"}
        if is_usable and (Form.FOREIGN_ID not in lacks or len(given) == _ID_LENGTH):
            return call
        return call | {"id": hashlib.sha256(b"%d" % number).hexdigest()[:_ID_LENGTH]}

    result = []
    for message in messages:
        taken = set[str]()
        calls = [fit(call, taken) for call in calls_of(message)]
        result.append(message | {"tool_calls": calls} if calls else message)
    return result


def _answering(call: dict[str, Any], result: Message, lacks: Form) -> Message:
    if lacks & _ID_FORMS:
        result = result | {"tool_call_id": call["id"]}
    return {"name": call["function"]["name"], **result} if Form.UNNAMED_RESULT in lacks else result


def _is_in_order(messages: list[Message], answers: dict[int, CallIndex]) -> bool:
    """Most templates show no ids, so a model takes the first result to be that of the first call, and so on."""
    order = list(answers.values())
    answered = set(order)
    skips_a_call = any(number and (message, number - 1) not in answered for message, number in order)
    follows_a_stray = any(messages[at - 1]["role"] == "tool" and at - 1 not in answers for at in answers)
    return order == sorted(order) and not skips_a_call and not follows_a_stray


def _forms_of_calls(messages: list[Message], answers: dict[int, CallIndex]) -> Form:
    found = Form(0)
    answered = set(answers.values())
    last_answered = max(answered, default=CallIndex(0, 0))
    latest = latest_caller = 0
    for at, message in enumerate(messages):
        if message["role"] != "tool":
            latest = at
        for number in range(len(calls_of(message))):
            latest_caller = at
            if number:
                found |= Form.PARALLEL_CALLS
            if (at, number) not in answered:
                found |= _unanswered(at, last_answered)
        if at in answers and latest != latest_caller:
            found |= Form.RESULT_AFTER_TEXT
        if at in answers and answers[at].message != latest_caller:
            found |= Form.RESULT_AFTER_OTHER_CALL
            # Calls in consecutive messages read as parallel calls, so long as all their results follow.
            if answers.get(at + 1) != _next_call(messages, answers[at]):
                found |= Form.RESULT_IN_ANOTHERS_PLACE
    return found


def _next_call(messages: list[Message], call: CallIndex) -> CallIndex:
    is_last = call.number + 1 == len(calls_of(messages[call.message]))
    return CallIndex(call.message + 1, 0) if is_last else CallIndex(call.message, call.number + 1)


def _unanswered(at: int, last_answered: CallIndex) -> Form:
    return Form.UNANSWERED_CALL | (Form.UNANSWERED_EARLIER_CALL if at < last_answered.message else Form(0))


def _group_results(messages: list[Message], answers: dict[int, CallIndex], lacks: Form) -> Iterator[Message]:
    """Yields the messages with each result right after its call, and a stand-in for a result whose place matters."""
    results: dict[CallIndex, list[Message]] = defaultdict(list)
    for at, index in answers.items():
        results[index].append(messages[at])
    others = [at for at in range(len(messages)) if at not in answers]
    last_answered = max(results, default=CallIndex(0, 0))
    for at in others:
        message, calls = messages[at], calls_of(messages[at])
        own = [results[CallIndex(at, number)] for number in range(len(calls))]
        needed = max((number for number, each in enumerate(own) if each), default=0)
        if at != others[-1]:
            needed = len(calls) if lacks & _unanswered(at, last_answered) else needed
        elif at < len(messages) - 1 and not any(own):  # a chat that ended with a result must not end with a call
            needed = len(calls)
        for call, each in zip(calls[:needed], own):
            if not each:
                each.append(_answering(call, missing_result(call), lacks))
        if calls and Form.PARALLEL_CALLS in lacks:
            for call, each in zip(calls, own):
                yield from (message | {"tool_calls": [call]}, *each)
                message = {"role": "assistant", "content": ""}
        else:
            yield from (message, *itertools.chain(*own))
