import pytest

from headrace.kernels import ops
from headrace.kernels.native.fetching import Fetching, Warming
from headrace.kernels.storage import Pages
from headrace.kernels.weights import Matrix
from headrace.sizes import MiB

ROWS = ops.Buffer(64)


def product(mebibytes):
    return ops.Linear(ROWS, ROWS, Matrix(mebibytes, MiB, read=None))


def attention(window=0):
    return ops.Attention(ROWS, ROWS, Pages(1, 64, 64, window), heads=1, scale=1.0)


def warming(*recorded):
    fetching = Fetching(list(recorded), lambda matrix: matrix.rows * matrix.columns)
    return [fetching.warming.get(op.weight) for op in recorded if isinstance(op, ops.Linear)]


def test_products_divide_the_next_attentions_pages_by_their_sizes():
    first, second = attention(), attention()
    assert warming(product(2), first, product(1), product(3), second, product(1)) == [
        Warming(first.pages, 0, 1),
        Warming(second.pages, 0, 0.25),
        Warming(second.pages, 0.25, 1),
        None,
    ]


EXPERTS = ops.Experts(ROWS, ROWS, ROWS, ROWS, up=[], down=[], activation="silu")


@pytest.mark.parametrize("between", [product(64), EXPERTS, attention(window=128)], ids=["large", "experts", "window"])
def test_pages_are_not_fetched_from_before_other_long_reads(between):
    last = attention()
    *earlier, nearest = warming(product(1), between, product(1), last)
    assert not any(earlier)
    assert nearest == Warming(last.pages, 0, 1)
