import random
from itertools import pairwise

import pytest

from headrace.kernels.storage import Pages, State, lay_out


def page_bytes(pages):
    return 32 * pages.kv_heads * (pages.key_size + pages.value_size)


@pytest.mark.parametrize("seed", range(30))
def test_no_two_layers_overlap_and_little_is_padding(seed):
    rng = random.Random(seed)
    layers, period = rng.randint(24, 90), rng.randint(2, 6)
    full = (rng.choice([1, 2, 4]), 512, 512) if seed % 2 else (8, 256, 256)
    others = rng.choice([lambda: Pages(8, 256, 256, window=1024), lambda: State((32, 128, 128))])
    storage = [others() if (layer + 1) % period else Pages(*full) for layer in range(layers)]
    layout = lay_out(storage, page_bytes, pad=lambda size: size)

    sizes = [page_bytes(each) if isinstance(each, Pages) else each.floats for each in storage]
    ranges = sorted((*place, place.offset + size) for place, size in zip(layout.places, sizes))
    assert all(one[0] < other[0] or one[2] <= other[1] for one, other in pairwise(ranges))
    for table, _, end in ranges:
        assert end <= (layout.block_bytes if table < layout.page_tables else layout.state_blocks * layout.block_floats)
    for group in layout.groups:
        used = sum(page_bytes(each) for each in storage if isinstance(each, Pages) and each.window == group.window)
        assert used > 0.9 * group.tables * layout.block_bytes
