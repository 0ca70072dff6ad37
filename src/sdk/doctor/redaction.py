"""Removes secrets from a report, which is made to be pasted in public. Other libraries' errors may quote them."""

import os
import re

_SECRET_NAME = re.compile(r"(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS?)(_|$)", re.IGNORECASE)
_SHORTEST_SECRET = 8  # a shorter value is a setting, as in HF_HUB_DISABLE_IMPLICIT_TOKEN=1
_SECRETS = re.compile(
    r"""
    \bhf_[A-Za-z0-9]{20,}                # a Hugging Face token
    | (?<=Bearer\ )[^\s'"]+              # an Authorization header
    | (?<=://)[^\s/]+(?=@)               # a URL's user and password
    | (?<=\?)[\w.%-]+=[^\s'"]+           # a URL's query, which may be a signature
    """,
    re.VERBOSE,
)


def redact(text: str) -> str:
    values = {value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "[redacted]")
    return _SECRETS.sub("[redacted]", text)
