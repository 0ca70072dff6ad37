"""These checks bound the size of a grammar before llguidance sees it.

llguidance's own limits stop most runaway work. The ones here refuse input that would take it seconds to compile, or
overflow its stack.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ...errors import InvalidRequest

MAX_GRAMMAR_CHARACTERS = 2**21
MAX_REFERENCE_DEPTH = 2048  # levels of JSON nesting, following each $ref
MAX_PROPERTIES = 1024  # an object's cost grows with the square of its optional properties
MAX_PROPERTY_PAIRS = 4 * MAX_PROPERTIES**2
MAX_REPETITIONS = 2048  # in total, over one regex or all the patterns of a schema
MAX_MULTIPLE = 10_000  # each possible remainder of a multipleOf is a lexer state
MAX_RULES = 1024  # rules and groups in a Lark or GBNF grammar; at worst each nests within the previous one
_REPETITION = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?|([?*+{]|\|(?=[|)])|(?<=\()\|)", re.DOTALL)


def _refusal(what: str, limit: int) -> InvalidRequest:
    return InvalidRequest(f"The schema, regex, grammar or tools have {what}, and the limit is {limit:,}.")


def check_regexes(*patterns: str) -> None:
    count = sum(1 for pattern in patterns for match in _REPETITION.finditer(pattern) if match[1])
    if count > MAX_REPETITIONS:
        raise _refusal(f"{count:,} repeated or optional parts", MAX_REPETITIONS)


def check_grammar(text: str) -> None:
    """Checks a Lark or GBNF grammar. Strings and comments are counted too, so that quoting can't hide anything."""
    count = len(re.findall(r"::=|[:(\[]", text))
    if count > MAX_RULES:
        raise _refusal(f"{count:,} rules and brackets", MAX_RULES)
    for match in re.finditer(r"%json\s*", text):
        with contextlib.suppress(json.JSONDecodeError, RecursionError):  # llguidance will report the error
            if isinstance(schema := json.JSONDecoder().raw_decode(text, match.end())[0], dict):
                check_schema(schema)
    check_regexes(*re.findall(r"/((?:\\.|[^/\\\n])+)/", text))


def check_schema(schema: dict[str, Any]) -> None:
    patterns: list[str] = []
    pairs = 0
    for node in _reachable(schema):
        if isinstance(properties := node.get("properties"), dict):
            required = node.get("required")
            optional = len(properties) - (len(required) if isinstance(required, list) else 0)
            if optional > MAX_PROPERTIES:
                raise _refusal(f"an object with {optional:,} optional properties", MAX_PROPERTIES)
            pairs += len(properties) * max(optional, 1)
        if isinstance(node.get("pattern"), str):
            patterns.append(node["pattern"])
        if isinstance(node.get("patternProperties"), dict):
            patterns += map(str, node["patternProperties"])
        if isinstance(step := node.get("multipleOf"), int | float) and _significand(step) > MAX_MULTIPLE:
            raise _refusal(f"a multipleOf whose digits come to {_significand(step):,}", MAX_MULTIPLE)
    if pairs > MAX_PROPERTY_PAIRS:
        raise _refusal(f"{pairs:,} pairs of optional properties within objects", MAX_PROPERTY_PAIRS)
    check_regexes(*patterns)


def _significand(number: float) -> int:
    return int(re.sub(r"e.*|\D", "", repr(number).removesuffix(".0")) or 0)


def resolve(root: Any, reference: Any) -> Any:
    """Returns the target of a local $ref, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node = root
    try:
        for part in unquote(reference).split("/")[1:]:
            node = node[int(part) if isinstance(node, list) else part.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return None
    return node


def _reachable(root: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns every object in the schema, after checking that no path through its references is too deep.

    llguidance may enter a cycle of references anywhere, so a cycle's depth is taken to be that of all its nodes.
    """
    nodes: list[Any] = [root]
    for node in nodes:
        nodes += _children(node)
    anchors: dict[str, Any] = {}
    for node in nodes:
        if isinstance(node, dict):
            anchors |= {f"{prefix}{node[key]}": node for key, prefix in (("$anchor", "#"), ("$id", "")) if key in node}

    def targets(node: Any) -> Iterator[Any]:
        reference = node.get("$ref") if isinstance(node, dict) else None
        if isinstance(target := resolve(root, reference) or anchors.get(str(reference)), dict | list):
            yield target
        yield from _children(node, skip=("$defs", "definitions"))

    depth = _deepest({id(node): [id(target) for target in targets(node)] for node in nodes})
    if depth > MAX_REFERENCE_DEPTH:
        raise _refusal(f"references that nest {depth:,} deep", MAX_REFERENCE_DEPTH)
    return [node for node in nodes if isinstance(node, dict)]


def _children(node: Any, skip: tuple[str, ...] = ()) -> list[Any]:
    values = node if isinstance(node, list) else [value for key, value in node.items() if key not in skip]
    return [value for value in values if isinstance(value, dict | list)]


def _deepest(edges: dict[int, list[int]]) -> int:
    """Returns an upper bound on the length of the longest path that repeats no node."""
    parents: dict[int, list[int]] = {node: [] for node in edges}
    for node, targets in edges.items():
        for target in targets:
            parents[target].append(node)
    unknown = {node: len(targets) for node, targets in edges.items()}
    heights = dict.fromkeys(edges, 1)
    settled = [node for node, count in unknown.items() if not count]
    for node in settled:
        for parent in parents[node]:
            heights[parent] = max(heights[parent], heights[node] + 1)
            unknown[parent] -= 1
            if not unknown[parent]:
                settled.append(parent)
    return max(heights.values()) + len(edges) - len(settled)  # unsettled nodes lead into cycles
