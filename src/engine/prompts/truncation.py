"""This module chooses the messages that `truncate` drops from a conversation.

It keeps the leading system messages, the task and the latest turns, and never parts a call from its results. The task
is what the user wrote before the first reply. If the cut falls inside a turn, the user's message that began it stays.

Dropping anything makes the rest of the prompt miss the prefix cache. So the number of tokens to drop is rounded up to a
multiple of a large step, and the cut then stays at the same message while the conversation grows by that step.
"""

import bisect
from collections.abc import Callable

from .messages import INSTRUCTION_ROLES, Message, count_instructions
from .pairing import pair_results


def truncate(
    messages: list[Message], length: int, target: int, measure: Callable[[list[Message]], int]
) -> list[Message]:
    """Returns messages of at most `target` tokens, or else the fewest that may be kept. All of them take `length`."""
    instructions = count_instructions(messages)
    cuts = _cuts(messages, instructions)
    if not cuts:
        return messages

    def keep(head: int, cut: int) -> list[Message]:
        if cut <= head:
            return messages
        asked = next((at for at in range(cut, head - 1, -1) if messages[at]["role"] == "user"), cut)
        is_inside_turn = asked < cut and messages[cut]["role"] == "assistant"
        return messages[:head] + ([messages[asked]] if is_inside_turn else []) + messages[cut:]

    # The size of a head is measured with an empty turn after it, since a template may need one.
    blank = {"role": "user", "content": ""}
    head, room = instructions, target - measure([*messages[:instructions], blank])
    task = max((cut for cut in cuts[: bisect.bisect_right(cuts, _end_of_task(messages))]), default=head)
    room_after_task = target - measure([*messages[:task], blank])
    # A task that takes most of the room is kept only while its own turn lasts.
    if 2 * room_after_task >= room and measure(keep(task, cuts[-1])) <= target:
        head, room = task, room_after_task
    step = 2 ** max(0, max(room, 0).bit_length() - 2)  # a power of two, so that a new max_tokens seldom changes it
    goal = target - (target - length) % step
    first = bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: measure(keep(head, cut)) <= goal)
    return keep(head, cuts[first])


def _end_of_task(messages: list[Message]) -> int:
    asked = next((at for at, message in enumerate(messages) if message["role"] == "user"), len(messages))
    return next((at for at in range(asked, len(messages)) if messages[at]["role"] == "assistant"), asked + 1)


def _cuts(messages: list[Message], instructions: int) -> list[int]:
    """Returns the indices at which the latest messages may begin. A late system message stays with what follows it."""
    last_results = {call.message: at for at, call in pair_results(messages).items()}
    cuts = []
    open_until = instructions
    for at in range(instructions, len(messages)):
        if at > open_until and messages[at]["role"] != "tool" and messages[at - 1]["role"] not in INSTRUCTION_ROLES:
            cuts.append(at)
        open_until = max(open_until, last_results.get(at, 0))
    return cuts
