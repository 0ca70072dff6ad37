"""Runs one small recording, with every kind of op, on any back end."""

import random
from array import array
from dataclasses import dataclass, replace

import torch

from headrace.kernels import ops
from headrace.kernels.backend import LoadOptions, Numerics
from headrace.kernels.encoding import Encoding, Rows, levels
from headrace.kernels.native.backend import NativeSpec
from headrace.kernels.native.library import start_variant, usable_variants
from headrace.kernels.recording import Recording
from headrace.kernels.reference.backend import ReferenceSpec
from headrace.kernels.step import UNUSED_DRAW, Draws, Limits, Span
from headrace.kernels.storage import Pages, State, pages_for
from headrace.kernels.weights import Matrix, Vector
from tests.checkpoints import TRITON

KERNELS = [*usable_variants(), "triton"]
VOCABULARY = 211
LIMITS = Limits(tokens=400, logit_rows=16, context=640, blocks=512)


@dataclass(frozen=True)
class Case:
    width: int = 72
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 16
    value_size: int | None = None
    rotated: int | None = None
    window: int = 0
    cap: float = 0.0
    alibi: bool = False
    head_norms: bool = False
    layer_norm: bool = False
    encoding: Encoding | None = None
    shuffled: bool = False
    experts: int = 0
    int8_cache: bool = False
    deterministic: bool = True
    latent: bool = False
    sinks: bool = False
    mamba: bool = False  # in place of the delta rule
    decay_floor: float | None = None  # gives the delta rule a decay for each channel
    sparse: str = ""  # what the indexer chooses: "tokens", "groups" or "compressed". With "all" there is none.
    streams: int = 0
    second_layer: tuple[int, int, int] | None = None  # its KV heads, head size and window
    delta_rule: tuple[int, int, int, int] | None = None  # key heads, heads, key size and value size


def random_codes(encoding, rows, depth, spread, generator):
    """Makes quantized rows whose weights are about `spread` from zero."""

    def uniform(*shape):
        return 1 + torch.rand(shape, generator=generator)

    if encoding.is_plain:
        count, groups = 2**encoding.bits, (rows, depth // encoding.group)
        zeros = (count // 2, count // 2 + 1) if encoding.is_symmetric else (3 * count // 8, 5 * count // 8)
        return Rows(
            torch.randint(count, (rows, depth), generator=generator, dtype=torch.uint8),
            ((1 + uniform(*groups)) / count * spread).half(),
            torch.randint(*zeros, groups, generator=generator, dtype=torch.uint8),
        )
    table = levels(encoding.codebook)[: 2**encoding.bits]
    usable = (table.abs() < 449).nonzero()[:, 0]
    codes = usable[torch.randint(len(usable), (rows, depth), generator=generator)].to(torch.uint8)
    groups, middle = (rows, depth // encoding.group), table[usable].mean()
    scales = uniform(*groups) * 0.6 * spread / table[usable].std()
    unit = scales.mean() / (5 if encoding.scales == "uint4" else 20) if encoding.has_factors else 1
    factors = (unit * uniform(rows, -(-depth // 256)) / 1.5).to(encoding.factor_dtype) if encoding.has_factors else None

    def stored(values):
        if encoding.scales == "e8m0":
            return (127 + values.log2().round()).to(torch.uint8)
        return (
            values.to(torch.float8_e4m3fn).view(torch.uint8)
            if encoding.scales == "e4m3"
            else values.to(encoding.scale_dtype)
        )

    if not encoding.has_offsets:
        return Rows(codes, stored(scales / unit), None, factors)
    if encoding.scales == "uint4":
        return Rows(codes, stored(scales / unit) | stored(2 * scales / unit) << 4, None, factors, factors * middle / 2)
    if encoding.has_factors:
        return Rows(codes, stored(scales / unit), stored(2 * scales / unit), factors, factors * middle / 2)
    return Rows(codes, stored(scales), stored(scales * middle))


def record(case, context):
    generator = torch.Generator().manual_seed(0)

    def vector(size, mean=0.0):
        values = mean + 0.3 * torch.randn(size, generator=generator)
        return Vector(size, lambda: values)

    def matrix(rows, columns, encoding=case.encoding, shuffled=case.shuffled, **options):
        result = Matrix(rows, columns, None, encoding, **options)
        if encoding and shuffled:
            order = torch.randperm(result.depth + encoding.group, generator=generator)
            result.order = torch.where(order < columns, order, -1)
        if encoding:
            parts = random_codes(encoding, rows, result.depth, columns**-0.5, generator)
        else:
            parts = ((torch.randn(rows, columns, generator=generator) / columns**0.5).bfloat16(),)
        result.read = lambda start, stop: Rows(*(None if part is None else part[start:stop] for part in parts))
        return result

    def norm(out, delta):
        bias = vector(case.width) if case.layer_norm else None
        return ops.Norm(out, stream, delta, vector(case.width, 1), 1e-5, bias, case.layer_norm)

    def attention(pages):
        qkv = ops.Buffer((case.heads + pages.kv_heads) * pages.key_size + pages.kv_heads * pages.stored_value_size)
        attended = ops.Buffer(case.heads * pages.value_size)
        return [
            ops.Linear(qkv, normed, matrix(qkv.width, width, bias=vector(qkv.width))),
            ops.WriteCache(qkv, pages, case.heads, None if case.alibi else angles, *head_norms, 1e-5),
            ops.Attention(attended, qkv, pages, case.heads, pages.key_size**-0.5, case.cap, slopes, sinks),
            ops.Linear(delta, attended, matrix(width, attended.width)),
            norm(normed, delta),
        ]

    def linear(width, x=None, fp32=True):
        steps.append(ops.Linear(out := ops.Buffer(width, fp32), x or normed, matrix(width, (x or normed).width)))
        return out

    def write_groups(pages, overlaps):
        wide, pooled = (1 + overlaps) * pages.key_size, ops.Buffer(pages.key_size, fp32=True)
        memory, biases = State((3 + 3 * overlaps, pages.key_size)), vector(pages.stride * wide)
        steps.append(ops.Compress(pooled, linear(wide), memory, pages.stride, linear(wide), biases))
        steps.extend([ops.Rotate(pooled, angles, pages.key_size, 2), ops.WriteCache(pooled, pages, 0)])

    def sparse_attention(pages):
        stride, chosen, recent = {"tokens": 1, "all": 20}.get(case.sparse, 4), None, None
        if case.sparse != "all":
            index, expands = Pages(1, 20, 20, latent=True, sparse=True, stride=stride), case.sparse != "compressed"
            write_groups(index, overlaps=not expands)
            chosen = ops.Buffer(ops.Select.width(33, stride), indices=True)
            steps.append(ops.Select(chosen, linear(20 * 20, fp32=False), linear(20), index, 33, expands))
        if case.sparse in ("compressed", "all"):
            pages, recent = replace(pages, stride=stride), replace(pages, window=37)
            write_groups(pages, overlaps=False)
        first, write, attend, *rest = attention(recent or pages)
        attend = ops.SparseAttention(attend.out, attend.qkv, pages, case.heads, attend.scale, chosen, recent, sinks)
        steps.extend([first, write, attend, *rest])

    def streams(count):
        one, other, shares = (ops.Buffer(size, fp32=True) for size in (count * width, count * width, count))
        indices, embedded = ops.Buffer(count, indices=True), ops.Buffer(count * width)
        tables = [word for head in range(count) for word in (2 + head % 2, 50 + head, 60 * head)]
        steps.append(ops.HashNgrams(indices, State((2,)), Vector.of_integers([2**44 + 7, 3**27, 5**19, *tables]), 7))
        steps.append(ops.Embed(embedded, matrix(60 * count, width), by="index", indices=indices))
        steps.extend([ops.Mix(one, normed, width), ops.Similarity(shares, one, embedded)])
        steps.append(ops.Mix(one, delta, width, shares, scale=2.0, add=True))
        weights = linear((2 + count) * count, one)
        steps.append(ops.StreamWeights(weights, vector(3, 1), vector(weights.width), count, 5, 1e-3))
        steps.append(ops.Mix(other, one, width, weights, column=2 * count))
        steps.append(ops.Mix(other, normed, width, weights, column=count, add=True))
        steps.extend([ops.Mix(delta, other, width, weights), norm(normed, delta)])

    def delta_net(key_heads, heads, key_size, value_size):
        channels = 2 * key_heads * key_size + heads * value_size
        unmixed, mixed = ops.Buffer(channels), ops.Buffer(channels, fp32=True)
        rule = "mamba2" if case.mamba else "delta" if case.decay_floor is None else "channel_delta"
        decays = heads * key_size if rule == "channel_delta" else heads
        controls, recalled = ops.Buffer(heads + decays, fp32=True), ops.Buffer(heads * value_size, fp32=True)
        gate, gated, opening = ops.Buffer(recalled.width), ops.Buffer(recalled.width), ops.Buffer(1, fp32=True)
        rates = Vector(heads, lambda: torch.logspace(-3, 0.5, heads))
        skips = vector(heads, 1) if case.mamba else None
        memory = State((heads, key_size, value_size))
        return [
            ops.Linear(unmixed, normed, matrix(channels, width)),
            ops.Convolve(mixed, unmixed, State((3, channels)), vector(4 * channels, 0.3), "silu"),
            ops.Linear(controls, normed, matrix(controls.width, width)),
            ops.Scan(
                recalled, mixed, controls, memory, key_heads, rates, vector(decays), rule, skips, case.decay_floor or 0
            ),
            ops.Linear(gate, normed, matrix(gate.width, width)),
            ops.Gate(gated, recalled, gate, "silu", vector(value_size, 1), value_size, 1e-2),
            ops.Linear(delta, gated, matrix(width, gated.width)),
            ops.Linear(opening, normed, matrix(1, width)),
            ops.Gate(delta, normed, opening, "sigmoid", add=True),
            norm(normed, delta),
        ]

    width, size, pairs = case.width, case.head_size, (case.rotated or case.head_size) // 2
    stream, delta, normed = ops.Buffer(width, fp32=True), ops.Buffer(width, fp32=True), ops.Buffer(width)
    angles, hidden, last = ops.Buffer(2 * pairs, fp32=True), ops.Buffer(300), ops.Buffer(width, per_logit_row=True)
    logits = ops.Buffer(VOCABULARY, fp32=True, per_logit_row=True)
    table = matrix(VOCABULARY, width, shuffled=False)
    head_norms = (vector(size, 1), vector(size, 1)) if case.head_norms else (None, None)
    slopes = Vector(case.heads, lambda: 2.0 ** -torch.arange(2.0, case.heads + 2)) if case.alibi else None
    sinks = vector(case.heads, 2) if case.sinks else None
    steps = [
        ops.Embed(stream, table, 3.0),
        ops.Embed(stream, matrix(context, width, encoding=None), by="position"),
        ops.RopeTable(angles, Vector(pairs, lambda: 0.7 ** torch.arange(pairs)), 1.1),
        norm(normed, None),
    ]
    pages = Pages(case.kv_heads, size, case.value_size or size, case.window, case.latent, sparse=bool(case.sparse))
    if case.sparse:
        sparse_attention(pages)
    else:
        steps += attention(pages)
    if case.streams:
        streams(case.streams)
    if case.second_layer:
        kv_heads, head_size, window = case.second_layer
        steps += attention(Pages(kv_heads, head_size, head_size, window))
    if case.delta_rule:
        steps += delta_net(*case.delta_rule) + delta_net(*case.delta_rule)
    if case.experts:
        router = ops.Buffer(case.experts, fp32=True)
        chosen, shares = ops.Buffer(2, indices=True), ops.Buffer(2, fp32=True)
        up = [matrix(2 * 40, width, gated=True) for _ in range(case.experts)]
        down = [matrix(width, 40) for _ in range(case.experts)]
        steps += [
            ops.Linear(router, normed, matrix(case.experts, width, encoding=None)),
            ops.Route(chosen, shares, router, normalize=not case.encoding),
            ops.Experts(delta, normed, chosen, shares, up, down, "silu"),
        ]
    else:
        rows = hidden.width * (1 if case.layer_norm else 2)
        up = matrix(rows, width, gated=not case.layer_norm, bias=vector(rows))
        steps += [
            ops.Linear(hidden, normed, up, "gelu_tanh" if case.layer_norm or case.cap else "silu"),
            ops.Linear(delta, hidden, matrix(width, hidden.width)),
        ]
    steps += [norm(last, delta), ops.Linear(logits, last, table, "soft_cap" if case.cap else "none", case.cap)]
    return Recording(logits, steps)


def open_backend(kernels, case=Case(), dtype=torch.float32, threads=2, limits=LIMITS, excess=0):
    kernels = start_variant(kernels) if kernels in usable_variants() else kernels  # AMX needs permission
    device = torch.device(TRITON["device"] if kernels == "triton" else "cpu")
    numerics = Numerics(device, dtype, case.int8_cache, case.deterministic, kernels, threads)
    if kernels == "triton":
        from headrace.kernels.triton.backend import TritonSpec as kind
    else:
        kind = ReferenceSpec if kernels == "reference" else NativeSpec
    backend = kind(record(case, limits.context), numerics).load(LoadOptions(limits, excess_bytes=excess))
    assert backend.device.type != "cuda" or not [each for each in backend.findings if each.status == "failed"]
    for slab in backend.slabs.parts:
        slab.fill_(255)  # NaN in every float format
    return backend


def sequences(lengths, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(VOCABULARY), k=length) for length in lengths]


class Request:
    """A request with blocks for all its tokens. Each span writes its state to the slot that it does not read."""

    def __init__(self, layout, tokens, free):
        def table(blocks):
            return array("i", [free.pop() for _ in range(blocks)])

        self.tokens = tokens
        self.pages = [(group, table(pages_for(len(tokens)))) for group in layout.groups for _ in range(group.tables)]
        self.states = [table(layout.state_blocks) for _ in range(layout.tables - layout.page_tables)]

    def span(self, start, end, rows=1, drafts=0):
        self.states = self.states[::-1]
        tables = [table[group.first_page(start) : pages_for(end)] for group, table in self.pages]
        return Span(start, self.tokens[start:end], tables + self.states, rows, drafts)


def place(backend, token_lists):
    """Makes a request for each list of tokens, with its blocks in shuffled order."""
    free = random.Random(0).sample(range(backend.limits.blocks), backend.limits.blocks)
    return [Request(backend.layout, tokens, free) for tokens in token_lists]


def step(backend, spans):
    backend.forward(spans)
    draws = Draws()
    draws.rows += UNUSED_DRAW * sum(span.logit_rows for span in spans)
    backend.sample(draws)()
    return backend.logits[: len(draws)].cpu().clone()


def run(backend, token_lists, schedule, rows=1):
    """`schedule` lists, for each step, how far each request gets. Returns logits by request and position."""
    requests = place(backend, token_lists)
    done, found = [0] * len(requests), {}
    for ends in schedule:
        going = [(index, end) for index, end in enumerate(ends) if end > done[index]]
        spans = [requests[i].span(done[i], end, min(rows, end - done[i])) for i, end in going]
        places = [
            (i, position) for (i, end), span in zip(going, spans) for position in range(end - span.logit_rows, end)
        ]
        found |= dict(zip(places, step(backend, spans)))
        done[: len(ends)] = map(max, done, ends)
    return found
