"""Says which extra to install, when one is missing."""

import importlib.util


def require(module: str, extra: str) -> None:
    if not importlib.util.find_spec(module):
        raise ImportError(f"This needs {module}. Install headrace with its [{extra}] extra.")
