"""Every variant of the native kernels, and Triton's, against the reference back end."""

import functools
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from headrace.kernels import ops
from headrace.kernels.encoding import Encoding, Rows, levels
from headrace.kernels.native.library import load, usable_variants
from headrace.kernels.native.records import structs
from headrace.kernels.recording import Recording
from headrace.kernels.step import Adjustment, Counts, Draw, Span, SpanHeader
from headrace.kernels.weights import Matrix
from headrace.models.checkpoints import scheme
from headrace.models.checkpoints.ggml_blocks import KEPT
from tests.kernels.harness import KERNELS, Case, open_backend, place, run, sequences, step

GGUF_TYPES = [
    "Q8_0",
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "IQ2_XS",
    "IQ1_S",
]
CASES = {
    "plain": Case(),
    "head of 80, partly rotated": Case(head_size=80, rotated=40, heads=3, kv_heads=1),
    "head of 96, normalized": Case(head_size=96, head_norms=True, heads=2, kv_heads=2),
    "head of 256, capped": Case(head_size=256, cap=3.0, heads=2, kv_heads=1),
    "window, odd head": Case(window=37, head_size=24, heads=7, kv_heads=1),
    "alibi, layer norm": Case(alibi=True, layer_norm=True, width=260),
    "int8": Case(encoding=Encoding(8, 64)),
    "int4": Case(encoding=Encoding(4, 32)),
    "int4 in act-order": Case(encoding=Encoding(4, 128), shuffled=True),
    "int4 in parts": Case(encoding=Encoding(4, 128), width=512),
    "fp8": Case(encoding=replace(scheme.FP8, group=128)),
    "fp8 of wide range": Case(encoding=replace(scheme.FP8, group=32, codebook="e5m2")),
    "mxfp4 experts": Case(encoding=scheme.MXFP4, experts=3),
    "nvfp4": Case(encoding=scheme.NVFP4),
    "nf4": Case(encoding=scheme.NF4),
    **{kind: Case(encoding=KEPT[kind].encoding) for kind in GGUF_TYPES},
    "experts": Case(experts=5),
    "quantized experts": Case(experts=3, encoding=Encoding(4, 32), shuffled=True),
    "int8 cache": Case(int8_cache=True, head_size=64),
    "vendor matmul": Case(deterministic=False),
    "values narrower than keys": Case(head_size=48, value_size=20),
    "head of 512": Case(head_size=512, heads=2, kv_heads=1),
    "latent": Case(head_size=576, value_size=512, rotated=64, latent=True, heads=20, kv_heads=1),
    "latent, odd sizes, int8": Case(head_size=94, value_size=84, rotated=10, latent=True, kv_heads=1, int8_cache=True),
    "sinks, capped": Case(sinks=True, cap=3.0, window=140),
    "mamba": Case(delta_rule=(2, 4, 12, 40), mamba=True),
    "unlike layers": Case(second_layer=(1, 40, 50)),
    "delta rule": Case(delta_rule=(1, 2, 16, 32)),
    "delta rule, odd sizes": Case(delta_rule=(2, 2, 10, 83)),
    "decay by channel": Case(delta_rule=(2, 2, 10, 20), decay_floor=0),
    "decay by channel, with a floor": Case(delta_rule=(2, 2, 16, 16), decay_floor=-0.5),
    "sparse tokens": Case(sparse="tokens", head_size=94, value_size=84, rotated=10, latent=True, heads=42, kv_heads=1),
    "sparse groups": Case(sparse="groups", head_size=24, rotated=8),
    "sparse groups, int8": Case(sparse="groups", int8_cache=True),
    "sparse compressed": Case(sparse="compressed", head_size=24, rotated=8, latent=True, kv_heads=1, sinks=True),
    "sparse, all compressed": Case(sparse="all", head_size=24, rotated=8, latent=True, kv_heads=1),
    "streams": Case(streams=3),
}
REQUESTS = sequences([300, 45, 2, 131])
MIXED = [(130, 17, 1, 0), (297, 18, 1, 128), (298, 45, 2, 129), (300, 45, 2, 131)]


@functools.cache
def expected(name):
    with closing(open_backend("reference", CASES[name])) as backend:
        return torch.stack(list(run(backend, REQUESTS, MIXED, rows=3).values()))


def logits(kernels, name, dtype):
    with closing(open_backend(kernels, CASES[name], dtype)) as backend:
        return torch.stack(list(run(backend, REQUESTS, MIXED, rows=3).values()))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kernels", KERNELS)
def test_float32_matches_the_reference(kernels, name):
    # In an int8 cache, a last-bit difference can round an entry the other way.
    tolerance = 1e-2 if CASES[name].int8_cache else 1e-4
    torch.testing.assert_close(logits(kernels, name, torch.float32), expected(name), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kernels", KERNELS)
def test_sixteen_bits_stay_near_the_reference(kernels, name):
    errors = (logits(kernels, name, torch.float16) - expected(name)).norm(dim=1) / expected(name).norm(dim=1)
    # Quantized weights take 8-bit inputs on the CPU. Rounding may also change an int8 entry, or a choice.
    tolerance = 0.04 if CASES[name].encoding else 0.01 if CASES[name].int8_cache else 0.005
    assert (errors.median() if CASES[name].experts or CASES[name].sparse else errors.max()) < tolerance


def extreme_rows(encoding, rows):
    """Every weight of a row has the highest level or the lowest, and the largest scale of either sign."""
    table = levels(encoding.codebook)[: 2**encoding.bits].nan_to_num(0)
    codes = torch.stack([table.argmax(), table.argmin()]).to(torch.uint8).repeat(rows // 2)[:, None].expand(rows, 256)
    most = 32 if encoding.bits == 3 else 128
    ends = {"int8": (most - 1, -most), "uint4": (255, 15), "e8m0": (127, 127), "e4m3": (56, 56)}
    scales = torch.tensor(ends.get(encoding.scales, (1, -1))).repeat_interleave(rows // 2)[:, None]
    scales = scales.expand(rows, 256 // encoding.group).to(encoding.scale_dtype)
    shift = 63 if encoding.has_offsets else 2 ** (encoding.bits - 1) * encoding.is_symmetric
    shifts = encoding.shift_dtype and torch.full(scales.shape, shift, dtype=encoding.shift_dtype)
    ones = torch.ones(rows, 1, dtype=encoding.factor_dtype) if encoding.has_factors else None
    return Rows(codes, scales, shifts, ones, ones if encoding.has_offsets else None)


EXTREME = {name: case.encoding for name, case in CASES.items() if case.encoding and "wide range" not in name}


@pytest.mark.parametrize("name", [*EXTREME, "int8 in groups of 128"])
@pytest.mark.parametrize("kernels", usable_variants())
def test_the_largest_codes_and_inputs_overflow_no_integer_sum(kernels, name, monkeypatch):
    encoding = EXTREME.get(name, Encoding(8, 128))
    inputs, stored = torch.tensor([[1.0], [-1.0]]).expand(2, 256), extreme_rows(encoding, 64)
    table, weights = Matrix(2, 256, lambda *_: Rows(inputs)), Matrix(64, 256, lambda *_: stored, encoding)
    x, out = ops.Buffer(256, fp32=True), ops.Buffer(64, fp32=True, per_logit_row=True)
    recording = Recording(out, [ops.Embed(x, table, 1.0), ops.Linear(out, x, weights)])
    monkeypatch.setattr("tests.kernels.harness.record", lambda *_: recording)
    with closing(open_backend(kernels, dtype=torch.float16)) as backend:
        for ids in ([0, 1], [0, 1] * 8):  # few rows take other kernels than many
            sums = step(backend, [Span(0, ids, (), len(ids))])
            precision = 1.3e-6 if encoding.codebook not in ("nf4", "e4m3") else 1e-4  # those take 16-bit inputs
            torch.testing.assert_close(sums, inputs[ids] @ encoding.decode(stored).T, atol=1e-5, rtol=precision)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "window, odd head",
        "int4 in parts",
        "Q2_K",
        "Q3_K",
        "Q4_K",
        "experts",
        "int8 cache",
        "delta rule",
        "mamba",
        "decay by channel",
        "sparse groups",
        "sparse compressed",
        "streams",
    ],
)
@pytest.mark.parametrize("kernels", KERNELS)
def test_bits_do_not_depend_on_batch_chunk_or_threads(kernels, name, dtype, dot_as_on_a_gpu):
    with closing(open_backend(kernels, CASES[name], dtype, threads=3)) as backend:
        together = run(backend, REQUESTS, MIXED, rows=3)
    with closing(open_backend(kernels, CASES[name], dtype, threads=1)) as backend:
        alone = run(backend, REQUESTS, [(300,), (0, 44), (0, 45), (0, 0, 2), (0, 0, 0, 7), (0, 0, 0, 131)], rows=8)
    shared = together.keys() & alone.keys()
    assert len(shared) > 12
    assert all(torch.equal(together[place], alone[place]) for place in shared)


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_step_writes_only_its_own_blocks(kernels):
    """A step of 5 tokens runs in a bucket of 8, after one that left other rows in the buffers."""
    with closing(open_backend(kernels, CASES["delta rule"])) as backend:
        first, second = place(backend, sequences([40, 5]))
        step(backend, [first.span(0, 40)])
        for slab in backend.slabs.parts:
            slab.fill_(255)
        pages, _, written = (span := second.span(0, 5)).tables
        step(backend, [span])
        assert set((torch.cat(backend.slabs.parts) != 255).any(dim=1).nonzero().flatten().tolist()) == {
            *pages,
            *written,
        }


@pytest.mark.parametrize("kernels", [*KERNELS, "reference"])
def test_drafts_get_their_logits_and_leave_the_state_as_it_was_before_them(kernels, dot_as_on_a_gpu):
    (tokens,) = sequences([12])
    with closing(open_backend(kernels, CASES["delta rule"])) as backend:
        plain, drafting = place(backend, [tokens, [*tokens[:8], 1, 2, 3]])
        expected = step(backend, [plain.span(0, 12, rows=6)])
        guessed = step(backend, [drafting.span(0, 11, rows=5, drafts=5)])
        drafting.tokens = tokens
        resumed = step(backend, [drafting.span(6, 12, rows=6)])
    tolerance = 1e-5 if kernels == "reference" else 0
    torch.testing.assert_close(guessed[:2], expected[:2], atol=tolerance, rtol=0)
    torch.testing.assert_close(resumed, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kernels", [*KERNELS, "reference"])
@pytest.mark.parametrize("case", ["delta rule", "sparse compressed", "streams"])
def test_a_span_goes_on_from_the_state_after_any_kept_draft(kernels, case, dot_as_on_a_gpu):
    (tokens,) = sequences([10])
    with closing(open_backend(kernels, CASES[case])) as backend:
        plain, drafting, *lenders = place(backend, [tokens, tokens, [], []])
        expected = step(backend, [plain.span(0, 10, rows=3)])
        span, kept = drafting.span(0, 9, rows=4, drafts=3), [each.states[0] for each in lenders]
        span.tables[-1], span.draft_states = span.tables[-1] + kept[0] + kept[1], 2
        step(backend, [span])
        for drafts, slot in enumerate(kept, 1):
            drafting.states = [lenders[0].states[1], slot]
            resumed = step(backend, [drafting.span(6 + drafts, 10, rows=2)])
            torch.testing.assert_close(resumed, expected[1:], atol=1e-5 if kernels == "reference" else 0, rtol=0)


@pytest.mark.parametrize("kernels", [*KERNELS, "reference"])
def test_a_copied_block_and_a_token_still_on_the_device_stand_in_for_the_originals(kernels):
    with closing(open_backend(kernels)) as backend:
        original, copy = (each.span(0, 9, rows=2) for each in place(backend, sequences([9, 9])))
        sampled = int(step(backend, [original])[1].argmax())
        backend.copy_blocks([(original.tables[0][0], copy.tables[0][0])])
        by_row, by_id = step(backend, [Span(9, [-2], copy.tables, 1), Span(9, [sampled], original.tables, 1)])
        torch.testing.assert_close(by_row, by_id, atol=1e-5, rtol=0)


@pytest.mark.parametrize("variant", usable_variants())
@pytest.mark.parametrize("kind", [Counts, SpanHeader, Draw, Adjustment])
def test_packed_tuples_lie_as_the_native_structs_do(variant, kind):
    codes = {name: "f" if annotation is float else "i" for name, annotation in kind.__annotations__.items()}
    packed = {name: (4 * index, codes[name]) for index, name in enumerate(kind._fields)}
    assert structs(load(variant))[kind.__name__] == packed
