"""Python imports this as it starts, if its folder is on PYTHONPATH."""

from tests.standin import process

process.install()
