"""Parses the text of Triton's IR, before or after it has layouts, into a tree of operations."""

import re
from dataclasses import dataclass, field

_LOCATION = re.compile(r" ?loc\((?:[^()]|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\))*\)")
_STATEMENT = re.compile(r'(?:(%[^ :]+)(?::(\d+))? = )?"?([\w.]+)"?(.*)')
VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")


@dataclass
class Region:
    arguments: list[str] = field(default_factory=list)
    operations: "list[Operation]" = field(default_factory=list)


@dataclass
class Operation:
    """`text` is all that follows its name, except its regions."""

    results: list[str]
    name: str
    text: str
    regions: list[Region] = field(default_factory=list)

    @property
    def operands(self):
        return VALUE.findall(self.text)

    def number(self, attribute):
        return int(re.search(rf"\b{attribute} = (-?\d+)", self.text)[1])

    def walk(self):
        yield self
        for region in self.regions:
            for operation in region.operations:
                yield from operation.walk()


def parse(text):
    """Returns the kernel's function. Layouts are written out in place of their aliases."""
    aliases = dict(re.findall(r"^(#(?!loc)\w+) = (.*)$", text, re.MULTILINE))

    def expand(line):
        return re.sub(
            r"#\w+\b(?![.<])", lambda alias: expand(aliases[alias[0]]) if alias[0] in aliases else alias[0], line
        )

    open_operations = [Operation([], "file", "", [Region()])]
    for line in (expand(_LOCATION.sub("", line).strip()) for line in text.splitlines() if line[:1] not in "#"):
        parent = open_operations[-1]
        if line.startswith("^"):
            parent.regions[-1].arguments = VALUE.findall(line)
        elif line.startswith("}") and line.endswith("{"):
            parent.regions.append(Region())
        elif line.startswith("}"):
            open_operations.pop().text += line[1:]
        else:
            result, count, name, rest = _STATEMENT.match(line).groups()
            results = [f"{result}#{index}" for index in range(int(count))] if count else [result] if result else []
            operation = Operation(results, name, rest)
            parent.regions[-1].operations.append(operation)
            if line.endswith("{"):
                operation.regions.append(Region())
                open_operations.append(operation)
    return next(operation for operation in open_operations[0].walk() if operation.name == "tt.func")


def shape_and_element(type_text):
    """Of the first type in the text. A pointer's element is `*` and what it points to."""
    sizes, pointer, element = re.search(r"((?:\d+x)*)(!tt\.ptr<)?(bf16|[fi]\d+)\b", type_text).groups()
    return tuple(map(int, sizes.split("x")[:-1])), "*" * bool(pointer) + element
