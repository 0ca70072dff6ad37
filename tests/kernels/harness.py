"""Runs one small recording, with every kind of operation, on any back end."""

import random
from array import array
from dataclasses import dataclass

import torch

from headrace.kernels import ops
from headrace.kernels.backend import Numerics
from headrace.kernels.native.backend import NativeBackend
from headrace.kernels.native.library import usable_variants
from headrace.kernels.reference.backend import ReferenceBackend
from headrace.kernels.step import BLOCK_TOKENS, DRAW, Draw, Draws, Limits, Span
from headrace.kernels.weights import Matrix, Rows, Vector
from tests.checkpoints import TRITON

KERNELS = [*usable_variants(), "triton"]
VOCABULARY = 211
LIMITS = Limits(tokens=400, logit_rows=16, context=640, blocks=64)


@dataclass(frozen=True)
class Case:
    width: int = 72
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 16
    rotated: int | None = None
    window: int = 0
    cap: float = 0.0
    alibi: bool = False
    head_norms: bool = False
    layer_norm: bool = False
    bits: int = 0
    group: int = 32
    shuffled: bool = False
    experts: int = 0
    int8_cache: bool = False
    deterministic: bool = True


def record(case):
    generator = torch.Generator().manual_seed(0)

    def vector(size, mean=0.0):
        values = mean + 0.3 * torch.randn(size, generator=generator)
        return Vector(size, lambda: values)

    def matrix(rows, columns, bits=case.bits, shuffled=case.shuffled, **options):
        result = Matrix(rows, columns, None, bits, case.group, **options)
        if bits and shuffled:
            order = torch.randperm(result.depth + case.group, generator=generator)
            result.order = torch.where(order < columns, order, -1)
        if bits:
            groups = (rows, result.depth // case.group)
            parts = (
                torch.randint(2**bits, (rows, result.depth), generator=generator, dtype=torch.uint8),
                ((2 + torch.rand(groups, generator=generator)) / 2**bits / columns**0.5).half(),
                torch.randint(3 * 2**bits // 8, 5 * 2**bits // 8, groups, generator=generator, dtype=torch.uint8),
            )
        else:
            parts = ((torch.randn(rows, columns, generator=generator) / columns**0.5).bfloat16(),)
        result.read = lambda start, stop: Rows(*(part[start:stop] for part in parts))
        return result

    def norm(out, delta):
        bias = vector(case.width) if case.layer_norm else None
        return ops.Norm(out, stream, delta, vector(case.width, 1), 1e-5, bias, case.layer_norm)

    width, size, pairs = case.width, case.head_size, (case.rotated or case.head_size) // 2
    stream, delta, normed = ops.Buffer(width, wide=True), ops.Buffer(width, wide=True), ops.Buffer(width)
    qkv, attended = ops.Buffer((case.heads + 2 * case.kv_heads) * size), ops.Buffer(case.heads * size)
    angles, hidden, last = ops.Buffer(2 * pairs, wide=True), ops.Buffer(300), ops.Buffer(width, per_logit_row=True)
    logits = ops.Buffer(VOCABULARY, wide=True, per_logit_row=True)
    table = matrix(VOCABULARY, width, shuffled=False)
    head_norms = (vector(size, 1), vector(size, 1)) if case.head_norms else (None, None)
    slopes = Vector(case.heads, lambda: 2.0 ** -torch.arange(2.0, case.heads + 2)) if case.alibi else None
    steps = [
        ops.Embed(stream, table, 3.0),
        ops.Embed(stream, matrix(LIMITS.context, width, bits=0), by_position=True),
        ops.Angles(angles, Vector(pairs, lambda: 0.7 ** torch.arange(pairs)), 1.1),
        norm(normed, None),
        ops.Linear(qkv, normed, matrix(qkv.width, width, bias=vector(qkv.width))),
        ops.WriteCache(qkv, 1, case.heads, None if case.alibi else angles, *head_norms, 1e-5),
        ops.Attention(attended, qkv, 1, case.heads, size**-0.5, case.window, case.cap, slopes),
        ops.Linear(delta, attended, matrix(width, attended.width)),
        norm(normed, delta),
    ]
    if case.experts:
        router = ops.Buffer(case.experts, wide=True)
        up = [matrix(2 * 40, width, gated=True) for _ in range(case.experts)]
        down = [matrix(width, 40) for _ in range(case.experts)]
        steps += [
            ops.Linear(router, normed, matrix(case.experts, width, bits=0)),
            ops.Experts(delta, normed, router, up, down, 2, not case.bits, "silu"),
        ]
    else:
        rows = hidden.width * (1 if case.layer_norm else 2)
        up = matrix(rows, width, gated=not case.layer_norm, bias=vector(rows))
        steps += [
            ops.Linear(hidden, normed, up, "gelu_tanh" if case.layer_norm or case.cap else "silu"),
            ops.Linear(delta, hidden, matrix(width, hidden.width)),
        ]
    steps += [norm(last, delta), ops.Linear(logits, last, table, "soft_cap" if case.cap else "none", case.cap)]
    return ops.Recording(ops.CacheShape(2, case.kv_heads, size), logits, steps)


def open_backend(kernels, case=Case(), dtype=torch.float32, threads=2):
    device = torch.device(TRITON["device"] if kernels == "triton" else "cpu")
    numerics = Numerics(device, dtype, case.int8_cache, case.deterministic, kernels, threads)
    if kernels == "triton":
        from headrace.kernels.triton.backend import TritonBackend as kind
    else:
        kind = ReferenceBackend if kernels == "reference" else NativeBackend
    backend = kind(record(case), numerics)
    backend.load(LIMITS, lambda size: None)
    backend.cache.fill_(255)  # NaN in every float format
    return backend


def sequences(lengths, seed=0):
    """Each one's tokens, and its blocks in shuffled order."""
    rng = random.Random(seed)
    free = rng.sample(range(LIMITS.blocks), LIMITS.blocks)
    return [
        (rng.choices(range(VOCABULARY), k=length), array("i", [free.pop() for _ in range(-(-length // BLOCK_TOKENS))]))
        for length in lengths
    ]


def step(backend, spans):
    backend.forward(spans)
    draws = Draws()
    draws.rows += DRAW.pack(*Draw()) * sum(span.logit_rows for span in spans)
    backend.sample(draws)()
    return backend.buffers[backend.recording.logits][: len(draws)].cpu().clone()


def run(backend, requests, schedule, rows=1):
    """`schedule` lists, for each step, how far each request gets. Returns logits by request and position."""
    done, found = [0] * len(requests), {}
    for ends in schedule:
        going = [(index, end) for index, end in enumerate(ends) if end > done[index]]
        spans = [
            Span(done[i], requests[i][0][done[i] : end], requests[i][1], min(rows, end - done[i])) for i, end in going
        ]
        places = [
            (i, position) for (i, end), span in zip(going, spans) for position in range(end - span.logit_rows, end)
        ]
        found |= dict(zip(places, step(backend, spans)))
        done[: len(ends)] = map(max, done, ends)
    return found
