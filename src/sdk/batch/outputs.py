"""Chooses an output's format by its name."""

from pathlib import Path

from ...errors import InvalidConfig
from ..extras import require
from .csv_store import CsvStore
from .store import Store

_OTHER_FORMATS = (".arrow", ".feather", ".xlsx", ".xls", ".gz", ".zip", ".zst", ".bz2", ".xz")


def open_store(output: Path) -> Store:
    if output.suffix.lower() in (".csv", ".tsv"):
        return CsvStore(output)
    if output.suffix.lower() not in (".parquet", ".pq"):
        return Store(output)
    require("pyarrow", "parquet")
    from .parquet_store import ParquetStore

    return ParquetStore(output)


def check_name(output: Path) -> None:
    if output.suffix.lower() in _OTHER_FORMATS:
        raise InvalidConfig(
            f"The output is JSON Lines, CSV or Parquet, not {output.suffix}. End its name in .jsonl, .csv or .parquet."
        )
