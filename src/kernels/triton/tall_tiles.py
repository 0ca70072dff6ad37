"""Lets prefill attention use a tall query tile only if, on this GPU, it is bit-identical to decode's short tile."""

from array import array
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...sizes import round_up
from .. import ops
from ..memory import zeros
from ..step import Span
from ..storage import BLOCK_TOKENS, pages_for
from .attention_work import SHORTEST_SPLIT, Heads
from .common import UNIT_BYTES
from .launch import Launch, compile_all, run_all
from .launches import Launcher
from .self_test import SelfTest, bit_identical
from .tiles import AttentionTiles

_QUERIES = 128
_CONTEXT = 2 * SHORTEST_SPLIT + _QUERIES
_INT8_SCALE = 0.5


class TallTileCheck:
    """The check runs one layer over a small KV cache of its own. `upload` makes a list of spans the current step."""

    def __init__(self, launcher: Launcher, op: ops.Attention, upload: Callable[[list[Span]], None]) -> None:
        self._launcher, self._op, self._upload = launcher, op, upload
        self._backend = backend = launcher.backend
        self._heads = Heads.of(op)
        self._context = min(backend.limits.context, _CONTEXT)
        self._queries = min(backend.limits.tokens, self._context, _QUERIES)
        self._generator = torch.Generator().manual_seed(0)

    def choose(self, self_test: SelfTest, checkpoint: Callable[[], None]) -> None:
        launcher = self._launcher
        proposed = launcher.attention_tiles[self._heads]
        plain = AttentionTiles(proposed.short, proposed.short)
        if proposed == plain or self._queries <= launcher.workspace.work_lists[self._heads].short_tokens:
            launcher.use_tiles(self._heads, plain)
            return
        calls = launcher.calls([self._op], self._queries)
        case = repr([call.specialization for call in calls if isinstance(call, Launch)])
        if not self_test.knows("tall tiles", case):
            compile_all(calls, self._backend.device, checkpoint)
        is_sound = self_test.passes("tall tiles", partial(self._agrees, proposed, plain), case)
        launcher.use_tiles(self._heads, proposed if is_sound else plain)

    def _agrees(self, proposed: AttentionTiles, plain: AttentionTiles) -> bool:
        blocks = round_up(pages_for(self._context), 2)
        cache = zeros((blocks, self._backend.page_bytes(self._op.pages)), torch.uint8, self._backend.device)
        for cancels in (False, True):
            self._fill(cache, cancels)
            if not bit_identical(self._attend(proposed, cache), self._attend(plain, cache)):
                return False
        return True

    def _random(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._generator)

    def _fill(self, cache: Tensor, cancels: bool) -> None:
        """Rounding to 16 bits hides nearly all differences. When terms cancel, only rounding errors are left."""
        op, views = self._op, self._backend.view_pages(self._op.pages, cache)
        rows = self._backend.buffers[op.qkv][: self._queries]
        queries = rows[:, : op.heads * op.pages.key_size].unflatten(1, (op.heads, -1))
        query, key, value = map(self._random, (queries, views.keys, views.values))
        if cancels:
            half = op.pages.key_size // 2
            large = 16 * self._random(key[..., :half])
            query[..., -half:] = query[..., :half]
            key[..., :half] += large
            key[..., -half:] -= large
            key[1::2], value[1::2] = key[::2], -value[::2]
            value[(self._context - self._queries) // (2 * BLOCK_TOKENS) * 2 :] = 0  # Masking would part these pairs.
        if views.scales is not None:
            views.scales.fill_(_INT8_SCALE)
            key, value = ((each / _INT8_SCALE).round().clamp(-127, 127) for each in (key, value))
        for to, source in ((queries, query), (views.values, value), (views.keys, key)):
            to.copy_(source)

    def _attend(self, tiles: AttentionTiles, cache: Tensor) -> Tensor:
        launcher, backend, op = self._launcher, self._backend, self._op
        launcher.use_tiles(self._heads, tiles)
        start, pages = self._context - self._queries, pages_for(self._context)
        groups = [group for group in backend.layout.groups for _ in range(group.tables)]
        numbers = [array("i", range(group.first_page(start), pages)) for group in groups]
        self._upload([Span(start, [0] * self._queries, numbers + [array("i")] * 2, 1)])
        blocks = torch.tensor([number for table in numbers for number in table])
        first = cache.data_ptr() - backend.views[op.pages].keys.data_ptr()
        launcher.scratch["tables"][: len(blocks)] = (first + blocks * cache.stride(0)) // UNIT_BYTES
        out = backend.buffers[op.out][: self._queries].zero_()
        run_all(launcher.calls([op], self._queries))
        return out.cpu()
