"""The requests that benchmarks send. Token ids are random, and output lengths are forced."""

import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InvalidRequest


class Turn(NamedTuple):
    """A turn's prompt tokens, which are appended to the conversation so far, and the number of tokens to generate."""

    tokens: list[int]
    output: int


Conversation = list[Turn]
_LENGTHS_SEED = 8  # gives the chat mix about 9,000 tokens in and 7,500 out
MIXES = {"chat": 64, "stream": 1, "prefill": 1, "agent": 16, "arrival": 8, "long": 8, "gpu": 256}  # requests at once


def mix(name: str, vocabulary: int, requests: int | None = None, seed: int = 0) -> list[Conversation]:
    """Returns a workload's conversations, to start all at once. The seed changes the tokens but not the lengths."""
    lengths = random.Random(_LENGTHS_SEED)
    words = random.Random(seed)
    count = requests or MIXES[name]

    def tokens(length: int) -> list[int]:
        return words.choices(range(vocabulary // 16, vocabulary // 2), k=length)  # this range avoids special tokens

    def lognormal(mu: float, least: int, most: int) -> int:
        return min(most, max(least, round(lengths.lognormvariate(mu, 0.8))))

    if name == "agent":
        system = tokens(1000)
        return [[Turn(system + tokens(60), 40), *(Turn(tokens(60), 40) for _ in range(3))] for _ in range(count)]
    if name == "arrival":  # a long prompt arrives while others are being answered
        return [[Turn(tokens(32), 8), Turn(tokens(2000), 1)], *([Turn(tokens(32), 64)] for _ in range(count))]
    sizes: Callable[[], tuple[int, int]] = {
        "chat": lambda: (lognormal(4.7, 16, 1024), lognormal(4.3, 8, 512)),
        "stream": lambda: (32, 256),
        "prefill": lambda: (2048, 1),
        "long": lambda: (6000, 100),
        "gpu": lambda: (lengths.randint(100, 1024), lengths.randint(100, 1024)),
    }[name]
    return [[Turn(tokens(prompt), output)] for prompt, output in (sizes() for _ in range(count))]


def sharegpt(path: Path) -> Iterator[tuple[str, str]]:
    """Yields each conversation's first question and answer, from a JSON array or JSON Lines."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data)).strip()
        whole = text.startswith("[")
        entries: Any = json.loads(text) if whole else [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path} is not a ShareGPT file, in JSON or JSON Lines ({error}).") from error
    for entry in entries:
        turns = entry.get("conversations") if isinstance(entry, dict) else None
        spoken = [each for each in turns if isinstance(each, dict)] if isinstance(turns, list) else []
        texts = [each.get("value") for each in spoken if each.get("from") != "system"]
        if len(texts) >= 2 and all(isinstance(text, str) and text for text in texts[:2]):
            yield str(texts[0]), str(texts[1])
