"""This module chooses the messages that `truncate` drops from a conversation.

It keeps the leading system messages, the task and the latest turns, and never parts a call from its results. The task
is what the user wrote before the first reply. If the cut falls inside a turn, the user's message that began it stays.

Dropping anything makes the rest of the prompt miss the prefix cache. So the number of tokens to drop is rounded up to a
multiple of a large step, and the cut then stays at the same message while the conversation grows by that step.
"""

import bisect
from collections.abc import Callable
from functools import cache

from .messages import INSTRUCTION_ROLES, Message, count_instructions
from .tool_results import pair_results


def truncate(
    messages: list[Message], length: int, target: int, measure: Callable[[list[Message]], int]
) -> list[Message]:
    """Returns messages of at most `target` tokens, or else the fewest that may be kept. All of them take `length`."""
    instructions = count_instructions(messages)
    boundaries = _boundaries(messages, instructions)
    # A late system message stays with the turn that follows it, or with the last one.
    end = len(messages) - count_instructions(messages[::-1])
    cuts = [at for at in boundaries if at < end and messages[at - 1]["role"] not in INSTRUCTION_ROLES]
    if not cuts:
        return messages

    def keep(head: int, cut: int) -> list[Message]:
        if cut <= head:
            return messages
        latest = messages[cut:]
        if latest[count_instructions(latest)]["role"] != "user":
            latest[:0] = [message for message in messages[head:cut] if message["role"] == "user"][-1:]
        return messages[:head] + latest

    def room_after(head: int) -> int:
        return max(0, target - measure([*messages[:head], {"role": "user", "content": ""}]))

    end_of_task = _end_of_task(messages)
    head = max((at for at in boundaries if at <= end_of_task), default=instructions)
    room, whole_room = room_after(head), room_after(instructions)
    # A task that takes most of the room is kept only while its own turn lasts.
    if 2 * room < whole_room or measure(keep(head, cuts[-1])) > target:
        head, room = instructions, whole_room

    @cache
    def size(cut: int) -> int:
        return measure(keep(head, cut))

    step = 1 << max(0, room.bit_length() - 2)  # a power of two, so that a new max_tokens seldom changes it
    goal = target - (target - length) % step
    first = bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: size(cut) <= goal)
    if first and size(cuts[first]) + step // 2 < size(cuts[first - 1]) <= target:
        first -= 1  # a long message that fits is not dropped merely for rounding
    return keep(head, cuts[first])


def _end_of_task(messages: list[Message]) -> int:
    asked = next((at for at, message in enumerate(messages) if message["role"] == "user"), len(messages))
    return next((at for at in range(asked, len(messages)) if messages[at]["role"] == "assistant"), asked + 1)


def _boundaries(messages: list[Message], instructions: int) -> list[int]:
    """Returns the indices at which the conversation can be divided with every call and its results on one side."""
    last_results = {call.message: at for at, call in pair_results(messages).items()}
    boundaries = []
    open_until = instructions
    for at in range(instructions, len(messages)):
        if at > open_until and messages[at]["role"] != "tool":
            boundaries.append(at)
        open_until = max(open_until, last_results.get(at, 0))
    return boundaries
