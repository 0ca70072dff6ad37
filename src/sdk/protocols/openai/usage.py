"""This module counts the reasoning tokens that chat completions and responses report."""

from typing import TYPE_CHECKING

from ....results import Completion

if TYPE_CHECKING:
    from ....models.tokenizers.tokenizer import Tokenizer


def reasoning_tokens(result: Completion, tokenizer: "Tokenizer") -> int:
    """The reasoning is tokenized again, so the markers around it don't count."""
    return min(len(tokenizer.encode(result.reasoning)), len(result.token_ids)) if result.reasoning else 0
