"""Runs a command on the stand-in card, as in: python -m tests.standin 90 scripts/gpu --rehearse"""

import argparse
import subprocess
import sys
import tempfile

from tests.standin import libcuda, process
from tests.standin.card import SHARED_BYTES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", default="Stand-in", help="the card's")
parser.add_argument("capability", type=int, choices=list(SHARED_BYTES))
parser.add_argument("command", nargs=argparse.REMAINDER)
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    libcuda.build(folder)
    sys.exit(subprocess.call(arguments.command, env=process.environment(folder, arguments.capability, arguments.name)))
