import math
import random
from contextlib import closing

import pytest
import torch
import transformers

from headrace.kernels import ops
from headrace.kernels.recording import Recording
from headrace.kernels.step import ADJUSTMENT, DRAW, NOT_FINITE, NOTHING_ALLOWED, Draw, Draws, Span, mask_bytes
from tests.kernels import harness

COUNT = 5003


@pytest.fixture(params=[*harness.KERNELS, "reference"])
def sample(request, monkeypatch):
    empty = Recording(ops.Buffer(COUNT, fp32=True, per_logit_row=True))
    monkeypatch.setattr(harness, "record", lambda case, context: empty)
    (tokens,) = harness.sequences([16])

    def run(logits, rows, adjustments=(), allowed=()):
        draws = Draws()
        draws.rows += b"".join(DRAW.pack(*row) for row in rows)
        draws.adjustments += b"".join(ADJUSTMENT.pack(*each) for each in adjustments)
        draws.masks += b"".join(
            sum(1 << token for token in each).to_bytes(mask_bytes(COUNT), "little") for each in allowed
        )
        draws.wants_top = any(row.top_count > 0 for row in rows)
        backend.forward([Span(0, tokens, [], len(rows))])
        backend.buffers[empty.logits][: len(rows)] = logits
        return backend.sample(draws)()

    with closing(harness.open_backend(request.param)) as backend:
        yield run


def logits_for(seed, spread=3.0):
    return spread * torch.randn(COUNT, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("seed", range(4))
def test_draws_follow_transformers_filters(sample, seed):
    rng, logits = random.Random(seed), logits_for(seed, spread=[0.5, 3, 8, 3][seed])
    rows, wanted = [], []
    for _ in range(12):
        row = Draw(
            rng.choice([0.3, 1.0, 2.0]),
            rng.choice([1, 0.9, 0.2]),
            rng.choice([0, 0, 0.05]),
            top_k=rng.choice([0, 0, 5, 700]),
        )
        scores = logits[None].double() / row.temperature
        scores = transformers.TopKLogitsWarper(row.top_k or COUNT)(None, scores)
        scores = transformers.MinPLogitsWarper(row.min_p)(None, transformers.TopPLogitsWarper(row.top_p)(None, scores))
        chances = scores[0].softmax(0)
        (token,) = rng.choices(range(COUNT), chances.tolist())
        rows.append(row._replace(uniform=float(chances[:token].sum() + chances[token] / 2)))
        wanted.append(token)
    assert sample(logits, rows).tokens == wanted


def test_tiny_temperatures_and_top_p_are_nearly_greedy(sample):
    logits = logits_for(0, spread=20)
    rows = [
        Draw(1e-4, uniform=0.999),
        Draw(1e-29, uniform=0.5),
        Draw(1.0, 1e-4, uniform=0.999),
        Draw(1.0, 1e-30),
        Draw(),
    ]
    assert sample(logits, rows).tokens == [int(logits.argmax())] * 5


def test_adjustments_and_masks_steer_the_token_but_not_its_logprob(sample):
    logits = logits_for(1)
    first, second, last = (int(logits.argsort(descending=True)[rank]) for rank in (0, 1, -1))
    adjustments = [(first, 1, 0.0), (last, 0, 100.0), (first, 0, -math.inf)]
    rows = [
        Draw(repetition_penalty=5.0, adjustments=1, top_count=0),
        Draw(first_adjustment=1, adjustments=1, top_count=0),
        Draw(1.0, uniform=0.5, mask=0, top_count=0),
        Draw(mask=1, first_adjustment=2, adjustments=1),
        Draw(target=17, top_count=5),
    ]
    result = sample(logits, rows, adjustments, allowed=[[COUNT - 1], [first]])
    assert result.tokens == [second, last, COUNT - 1, NOTHING_ALLOWED, first]
    logprobs = logits.log_softmax(0)
    assert [*result.logprobs[:3], result.logprobs[4]] == pytest.approx(
        logprobs[[second, last, -1, 17]].tolist(), abs=1e-4
    )
    assert result.top_tokens[80:85] == logprobs.topk(5).indices.tolist()
    assert result.top_logprobs[80:85] == pytest.approx(logprobs.topk(5).values.tolist(), abs=1e-4)


def test_a_row_that_is_not_finite_is_reported_alone(sample):
    logits = logits_for(2).repeat(3, 1)
    logits[0, -1], logits[2, 5] = math.nan, math.inf
    assert sample(logits, [Draw(1.0, 0.9), Draw(), Draw()]).tokens == [NOT_FINITE, int(logits[1].argmax()), NOT_FINITE]


@pytest.mark.parametrize("draw", [Draw(1.0), Draw(1.0, top_k=3), Draw(1.0, 0.01), Draw(1.0, min_p=0.5)])
@pytest.mark.parametrize("tied", [range(COUNT), range(7, COUNT, 29), range(4000, 4010)])
def test_tokens_that_tie_with_the_last_one_kept_are_kept_too(sample, draw, tied):
    logits = logits_for(3) - 200
    logits[tied] = 2.0
    places = [0, len(tied) // 3, len(tied) - 1]
    rows = [draw._replace(uniform=(place + 0.5) / len(tied)) for place in places]
    assert sample(logits, rows).tokens == [tied[place] for place in places]
