"""The indexer's choice against a sort, with scores that are exact and often tied."""

from contextlib import closing

import pytest
import torch

from headrace.kernels import ops
from headrace.kernels.encoding import Rows
from headrace.kernels.recording import Recording
from headrace.kernels.storage import Pages
from headrace.kernels.weights import Matrix
from tests.kernels.harness import KERNELS, VOCABULARY, open_backend, place, sequences, step

BUDGET, HEADS, SIZE = 12, 3, 2


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("kernels", [*KERNELS, "reference"])
def test_the_best_are_listed_in_order_and_ties_go_to_the_earlier(kernels, stride, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    tables = [torch.randint(-2, 3, (VOCABULARY, n), generator=generator).float() for n in (SIZE, HEADS * SIZE, HEADS)]
    key, queries, weights = buffers = [ops.Buffer(table.shape[1], fp32=True) for table in tables]
    pages = Pages(1, SIZE, SIZE, latent=True, sparse=True, stride=stride)
    chosen, logits = ops.Buffer(ops.Select.width(BUDGET, stride), indices=True), ops.Buffer(SIZE, True, True)
    recorded = [
        *(ops.Embed(out, Matrix(*rows.shape, lambda *_, rows=rows: Rows(rows))) for out, rows in zip(buffers, tables)),
        ops.WriteCache(key, pages, 0),
        ops.Select(chosen, queries, weights, pages, BUDGET, expands=True),
        ops.Norm(logits, key, None, None, 0.0),
    ]
    monkeypatch.setattr("tests.kernels.harness.record", lambda *_: Recording(logits, recorded))
    (tokens,) = sequences([170])
    keys, tied = tables[0][tokens][stride - 1 :: stride], 0
    with closing(open_backend(kernels, threads=3)) as backend:
        (request,) = place(backend, [tokens])
        for start, end in [(0, 16), (16, 50), (50, 160), (160, 161), (161, 170)]:  # one token is divided among threads
            rows = min(9, end - start)
            step(backend, [request.span(start, end, rows)])
            first = 0 if kernels not in ("triton", "reference") else end - start - rows  # the others drop no rows
            for position, row in zip(range(end - rows, end), backend.buffers[chosen][first:].tolist()):
                token, count = tokens[position], (position + 1) // stride
                scores = (tables[2][token] @ (tables[1][token].view(HEADS, SIZE) @ keys[:count].T).relu()).tolist()
                ranked = sorted(range(count), key=lambda group: (-scores[group], group))
                expected = [group * stride + each for group in sorted(ranked[:BUDGET]) for each in range(stride)]
                assert row[1 : 1 + row[0]] == [*expected, *range(count * stride, position + 1)]
                tied += count > BUDGET and scores[ranked[BUDGET - 1]] == scores[ranked[BUDGET]]
    assert tied > 10
