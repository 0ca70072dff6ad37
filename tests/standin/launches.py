"""Runs one launch of a kernel on the stand-in card, and notes every address that it uses."""

import ctypes
import json
from functools import cached_property
from pathlib import Path

import numpy as np

from tests.standin import arithmetic
from tests.standin.card import SHARED_BYTES, Refusal, Use
from tests.standin.programs import Program

_MOST_PROGRAMS = (2**31 - 1, 65535, 65535)
_SHARED_BYTES_UNASKED = 48 << 10


class Kernel:
    """`files` are those that Triton's compiler wrote."""

    def __init__(self, name, files):
        self.name = name
        self.text = Path(files[f"{name}.ttir"]).read_text()
        self.metadata = json.loads(Path(files[f"{name}.json"]).read_text())
        self.shared_limit = _SHARED_BYTES_UNASKED

    @cached_property
    def program(self):
        return Program(self.text, self.metadata["num_warps"])


class Launch:
    """It is also the `memory` of the kernel's program. A card's `defects` take effect here:

    - "tall dots" and "wide dots": with 64 or more rows, or 32 or more columns, they add in another order.
    - "assembly": it gives other bits.
    - "dependent launch": the wait returns before the last kernel has written anything.
    - "pinned reads": they give zeros.
    """

    def __init__(self, card, kernel, config, parameters, is_dependent):
        self.card, self.kernel, self.grid, self._is_dependent = card, kernel, tuple(config.grid), is_dependent
        if any(count > most for count, most in zip(self.grid, _MOST_PROGRAMS)) or np.prod(config.block) > 1024:
            self._refuse(f"has a grid of {self.grid} and a block of {tuple(config.block)}", "INVALID_VALUE")
        if config.shared_bytes > min(kernel.shared_limit, SHARED_BYTES[card.capability]):
            self._refuse(f"takes {config.shared_bytes} bytes of shared memory", "INVALID_VALUE")
        if is_dependent and card.capability < 90:
            self._refuse("is a dependent launch on a card without them", "NOT_SUPPORTED")
        kinds = kernel.program.parameters
        self._arguments = [
            np.frombuffer(ctypes.string_at(address, np.dtype(held).itemsize), held)[0]
            for address, held in zip(
                (ctypes.c_uint64 * len(kinds)).from_address(parameters), map(arithmetic.held_type, kinds)
            )
        ]
        self._pointed_at = [card.find(value) for value, kind in zip(self._arguments, kinds) if "*" in kind and value]

    def _refuse(self, problem, status):
        self.card.violation(f"{self.kernel.name} {problem}")
        raise Refusal(status)

    def run(self, stream):
        if not all(allocation and allocation.is_live for allocation in self._pointed_at):
            self._refuse("has an argument outside every live allocation", "ILLEGAL_ADDRESS")
        self._uses, self._has_waited = {}, not self._is_dependent
        with np.errstate(all="ignore"):
            self.kernel.program.run(self, self.grid, *self._arguments)
        self.card.submit(stream, self.kernel.name, self._uses.values())
        self._uses = {}

    def wait(self):
        self._has_waited = True

    def _runs(self, addresses, element, writes):
        """For each allocation that they lie in: which of them do, its elements, and their places there."""
        if not self._has_waited:
            self.card.violation(f"{self.kernel.name} uses memory before the kernel that it follows has ended")
        size, which, own = arithmetic.itemsize(element), slice(None), addresses
        while own.size:
            first, last = int(own.min()), int(own.max())
            allocation = self.card.find(first)
            if not allocation or first + size > allocation.end or first % size:
                self._refuse("uses an address that is unaligned or outside every live allocation", "ILLEGAL_ADDRESS")
            if is_shared := last + size > allocation.end:
                which = (addresses >= first) & (addresses + size <= allocation.end)
                own = addresses[which]
                last = int(own.max())
            if not (use := self._uses.get((allocation, writes))):
                use = self._uses[allocation, writes] = Use(allocation, writes, first, last, [])
                self.card.finish_transfers(lambda other, allocation=allocation: other.allocation is allocation)
            use.start, use.end = min(use.start, first), max(use.end, last + size)
            use.addresses.append(own)
            elements = allocation.bytes[: len(allocation.bytes) // size * size].view(arithmetic.STORED[element])
            if self._is_unreadable(allocation) and not writes:
                elements = np.zeros_like(elements)
            yield which, elements, (own - allocation.start) // size
            if not is_shared:
                return
            which = addresses + size > allocation.end
            own = addresses[which]

    def _is_unreadable(self, allocation):
        defects = self.card.defects
        if allocation.kind == "device":
            return (
                "dependent launch" in defects and self._is_dependent and any(use.writes for use in allocation.uses[-1:])
            )
        return "pinned reads" in defects

    def load(self, shape, element, addresses, mask=np.True_, other=0):
        addresses, mask = np.broadcast_to(addresses, shape), np.broadcast_to(mask, shape)
        wanted = addresses[mask]
        found = np.empty(wanted.shape, arithmetic.STORED[element])
        for which, elements, places in self._runs(wanted, element, writes=False):
            found[which] = elements[places]
        tile = np.full(shape, other, arithmetic.HELD[element])
        tile[mask] = arithmetic.from_stored(found, element)
        return tile[()]

    def store(self, shape, element, addresses, values, mask=np.True_):
        addresses, values, mask = (np.broadcast_to(each, shape) for each in (addresses, values, mask))
        stored = arithmetic.to_stored(values[mask], element)
        for which, elements, places in self._runs(addresses[mask], element, writes=True):
            elements[places] = stored[which]

    def add(self, shape, element, addresses, values, mask=np.True_):
        before = self.load(shape, element, addresses, mask)
        self.store(shape, element, addresses, before + values, mask)
        return before

    def dot(self, left, right, total):
        defects = self.card.defects
        differs = ("tall dots" in defects and len(left) >= 64) or ("wide dots" in defects and right.shape[1] >= 32)
        return arithmetic.dot(left, right, total, *[8] * differs)

    def assembly(self, code, operands, element):
        wrong = code.replace("0x000f000f", "0x000f000e")
        return arithmetic.assembly(wrong if "assembly" in self.card.defects else code, operands, element)
