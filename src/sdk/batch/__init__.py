"""Batch jobs: a table of prompts in, a file of answers out, resumable at any moment."""

from collections.abc import Iterable

from ...keywords import TextOrPath
from ...results import BatchSummary


def merge(inputs: Iterable[TextOrPath] | TextOrPath, output: TextOrPath) -> BatchSummary:
    """Joins the outputs of a job's shards into the output that one unbroken run would have written.

    `inputs` are their paths, in any order, or a glob. A shard that is missing, unfinished or from another job raises
    InvalidConfig, and nothing is written.
    """
    from .merging import merge_shards

    return merge_shards(inputs, output)
