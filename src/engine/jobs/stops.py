"""This module finds stop strings in text that arrives in pieces, and holds back text that may be the start of one.

The first stop to be complete wins, so the result doesn't depend on how the text is tokenized. A special token that is
left out of the text still matches by its spelling, but a stop can't begin in the middle of that spelling: "start"
doesn't match <|im_start|>.
"""

import bisect
from collections.abc import Iterable
from typing import NamedTuple


class _Match(NamedTuple):
    end: int
    start: int
    stop: str


class Stops:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = sorted(stops)
        self._initials = {stop[0] for stop in self._stops}
        self.held = ""  # trailing text that may be the start of a stop
        self._skipped: list[tuple[int, str]] = []  # special tokens that may be part of a stop, by offset in `held`

    @property
    def has_skipped(self) -> bool:
        return bool(self._skipped)

    def scan(self, piece: str, pending: str = "", skipped: str = "", may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that certainly precedes any stop, and the stop if one is complete.

        `pending` is text that follows `piece`, and will be part of a later piece. `skipped` is the spelling of a
        special token that follows both.
        """
        text = self.held + piece
        matches = [_Match(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        safe = self._first_begun(text, range(len(text)))
        if skipped:
            self._skipped.append((len(text) + len(pending), skipped))
        if self._skipped:
            safe = min(safe, self._scan_with_skipped(text + pending, matches))
            self._skipped = [(offset - safe, spelling) for offset, spelling in self._skipped]
        if matches and may_stop:
            first = min(matches)
            return (text + pending)[: first.start], first.stop
        self.held = text[safe:]
        return text[:safe], None

    def _scan_with_skipped(self, text: str, matches: list[_Match]) -> int:
        """Adds the matches that include a skipped token, and returns the offset at which another may have begun."""
        spelled, done = "", 0
        offsets: list[int] = []  # for each character of `spelled`, its offset in `text`
        starts: list[int] = []  # the places in `spelled` where a stop may begin
        places: list[int] = []  # the place of each skipped token in `spelled`
        for offset, spelling in [*self._skipped, (len(text), "")]:
            run = text[done:offset]
            starts += range(len(spelled), len(spelled) + len(run) + bool(spelling))
            places.append(len(spelled) + len(run))
            offsets += [*range(done, done + len(run)), *[offset] * len(spelling)]
            spelled += run + spelling
            done = offset
        offsets.append(len(text))
        for at in (at for at in starts if spelled[at] in self._initials):
            found = (stop for stop in self._stops if at + len(stop) > places[0] and spelled.startswith(stop, at))
            matches += (_Match(offsets[at + len(stop)], offsets[at], stop) for stop in found)
        begun = self._first_begun(spelled, starts)
        self._skipped = [each for each, place in zip(self._skipped, places) if place >= begun]
        return offsets[begun]

    def _first_begun(self, text: str, starts: Iterable[int]) -> int:
        """Returns the first of `starts` from which the rest of the text is an incomplete stop, or else its length."""
        for at in starts:
            if text[at] in self._initials:
                following = bisect.bisect_right(self._stops, rest := text[at:])
                if following < len(self._stops) and self._stops[following].startswith(rest):
                    return at
        return len(text)
