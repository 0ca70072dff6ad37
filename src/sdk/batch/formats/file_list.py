"""How job format 5 chooses and orders the files of a folder or a glob. A change here would renumber stored rows."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ....errors import InvalidRequest

_MAGIC = {b"PAR1": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow", b"PK\x03\x04": "xlsx"}
_BINARY = {
    ".parquet": "parquet", ".pq": "parquet", ".arrow": "arrow", ".arrows": "arrow", ".feather": "arrow",
    ".xlsx": "xlsx", ".xlsm": "xlsx",
}  # fmt: skip
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")
_ROWS_OR_NOTES = (".json", ".txt")
_NOT_ROWS = (
    ".md", ".yaml", ".yml", ".py", ".pdf", ".crc", ".job", ".job.rows", "license", "readme", "notice", ".png", ".jpg",
    ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif",
)  # fmt: skip
_METADATA = (
    "license.txt", "readme.txt", "notice.txt", "thumbs.db", "desktop.ini", "state.json", "dataset_info.json",
    "dataset_infos.json", "dataset_dict.json",
)  # fmt: skip
_HIDDEN = (".", "_", "~$")  # the last marks the lock file of a workbook that is open in Excel


class Listing(NamedTuple):
    files: list[Path]
    passed_over: list[Path]  # text files that were taken for notes, though they could hold rows


def binary_format(path: Path) -> str | None:
    """Returns the format of a file that is not text, by its first bytes or else by its name."""
    with path.open("rb") as file:
        start = file.read(8)
    return next((name for magic, name in _MAGIC.items() if start.startswith(magic)), _BINARY.get(path.suffix.lower()))


def list_files(path: Path, has_format: bool) -> Listing:
    """Lists the files with rows in a folder or a glob, in the order of their names.

    With `has_format`, the job names the files' format, so their names need not.
    """
    is_folder = path.is_dir()
    matches = [str(path)] if is_folder else [name for name in glob.glob(str(path), recursive=True) if _shows(name)]
    found = [Path(name) for name in sorted({file for match in matches for file in _files_under(match)})]
    binary = {file: kind for file in found if (kind := binary_format(file))}
    texts = {file: file.name.lower().removesuffix(".gz") for file in found if file not in binary}
    texts = {file: name for file, name in texts.items() if not name.endswith(_NOT_ROWS) and name not in _METADATA}
    unknown = [file for file, name in texts.items() if not name.endswith(_TABLES + _ROWS_OR_NOTES)]
    if unknown and is_folder and not has_format:
        raise InvalidRequest(
            f"{unknown[0]} is in no format that its name or its first bytes tell. Move it out of the folder, choose "
            "the files with a glob, or name their format with format= (--format)."
        )
    notes = {file for file, name in texts.items() if name.endswith(".txt")}
    if len(notes) == len(texts) and not binary:
        notes.clear()
    if (
        is_folder
        and set(binary.values()) == {"parquet"}
        and all(name.endswith(_ROWS_OR_NOTES) for name in texts.values())
    ):
        notes = set(texts)  # the writers of Parquet folders keep their metadata in JSON, under any name
    files = [file for file in found if file in binary or (file in texts and file not in notes)]
    if not files:
        raise InvalidRequest(f"{path} {'holds' if is_folder else 'matches'} no file of rows.")
    return Listing(files, sorted(notes))


def _shows(name: str) -> bool:
    return not os.path.basename(name).startswith(_HIDDEN)


def _files_under(path: str) -> Iterator[str]:
    if not os.path.isdir(path):
        if os.path.isfile(path) or not os.path.exists(path):  # a broken link is reported, and a pipe is not opened
            yield path
        return
    names = os.listdir(path)
    for name in filter(_shows, names):
        # The datasets library keeps what it has computed from a saved dataset beside the dataset's own rows.
        if not (name.startswith("cache-") and name.endswith(".arrow") and "state.json" in names):
            yield from _files_under(os.path.join(path, name))
