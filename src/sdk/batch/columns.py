"""Finds a table's columns by name, and names those whose own name is missing or taken."""

from collections import Counter
from collections.abc import Container, Iterable


def column_key(name: str) -> str:
    return name.strip().casefold()


class Names:
    """The names of a table's columns, or of one row's. An exact name is preferred, and otherwise case is ignored."""

    def __init__(self, names: Iterable[str]) -> None:
        self.all = list(names)
        self._by_key: dict[str, list[str]] = {}
        for name in self.all:
            self._by_key.setdefault(column_key(name), []).append(name)

    def matches(self, wanted: str) -> list[str]:
        similar = self._by_key.get(column_key(wanted), [])
        return [name for name in similar if name.strip() == wanted.strip()] or similar

    def first(self, wanted: str) -> str | None:
        return next(iter(self.matches(wanted)), None)

    def has(self, wanted: str) -> bool:
        return column_key(wanted) in self._by_key

    def first_missing(self, wanted: Iterable[str]) -> str | None:
        return next((name for name in wanted if not self.has(name)), None)


def header_names(header: list[str]) -> list[str]:
    """Gives every column of a CSV file a name of its own, as pandas does: `Unnamed: 0`, or `note.1` after `note`."""
    given = [name.strip() for name in header]
    reserved, repeats, names = set(given), Counter[str](), dict[str, None]()
    for position, own in enumerate(given):
        name = stem = own or f"Unnamed: {position}"
        while name in names or (name != own and name in reserved):
            repeats[stem] += 1
            name = f"{stem}.{repeats[stem]}"
        names[name] = None
    return list(names)


def output_names(kept: Iterable[str], reserved: Container[str]) -> dict[str, str]:
    """Names the input columns that are kept. A name that clashes with another column gets the prefix `input_`."""
    names: dict[str, str] = {}
    taken = set[str]()
    for own in kept:
        name = own
        while name in reserved or name in taken:
            name = f"input_{name}"
        taken.add(name)
        names[own] = name
    return names
