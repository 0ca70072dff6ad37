"""Puts a process, and those that it starts, on the stand-in card."""

import atexit
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
card = None  # in such a process


def environment(folder, capability, name="Stand-in"):
    """`folder` is where the library was built."""
    path = [Path(__file__).with_name("site"), ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "TRITON_LIBCUDA_PATH": str(folder),
        "STANDIN_CARD": f"{capability} {name}",
        # What the stand-in finds in self-tests and timings must not be taken for a real card's.
        "TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", str(ROOT / "build/triton-cache")),
    }
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | own


def install():
    global card
    import triton

    from tests.standin import torch_cuda
    from tests.standin.card import Card
    from tests.standin.libcuda import Driver

    capability, name = os.environ["STANDIN_CARD"].split(" ", 1)
    card = Card(int(capability), name)
    card.driver = Driver(card, os.environ["TRITON_LIBCUDA_PATH"])
    triton.knobs.runtime.kernel_load_start_hook.add(card.driver.about_to_load)
    torch_cuda.install(card)
    atexit.register(_fail_if_a_rule_was_broken)


def _fail_if_a_rule_was_broken():
    if card.violations:
        print("The stand-in driver's rules were broken:", *card.violations, sep="\n  ", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)
