"""Opens a text input: checks that it is text, and decides its encoding."""

import codecs
from pathlib import Path

import charset_normalizer

from ...errors import InvalidRequest
from .formats.text_reader import TextReader, first_bytes, unicode_encoding

_NOT_TEXT = {
    b"\x1f\x8b": "compressed twice",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "compressed with xz",
    b"PK\x03\x04": "a workbook or a zip file",
    b"PAR1": "Parquet",
    b"\xd0\xcf": "a workbook",
}
_SAMPLE_BYTES = 2**16
# Text in a code page is seldom valid UTF-8, so even a few valid non-ASCII lines mean a damaged UTF-8 file.
_INVALID_LINES_PER_VALID = 10


def open_text(path: Path, encoding: str | None) -> TextReader:
    """Without an `encoding`, the file is taken for Unicode."""
    if not path.is_file():
        raise InvalidRequest(f"{path} is not a file. A job reads its input more than once, so it can't be a pipe.")
    start = first_bytes(path)
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InvalidRequest(f"{path} is {kind}. Save it as JSON Lines, CSV or plain text, or as Parquet.")
    if not encoding:
        return TextReader(path, unicode_encoding(path))
    try:
        "".encode(encoding)
    except (LookupError, TypeError):
        raise InvalidRequest(f'encoding={encoding!r} is unknown. Give one such as "cp1251" or "utf-8".') from None
    return TextReader(path, codecs.lookup(encoding).name)


def detect_encoding(reader: TextReader) -> str:
    """A file that is not Unicode must look like cp1252, which Excel writes for Western languages, or is refused."""
    if reader.encoding != "utf-8":
        return reader.encoding
    valid = invalid = 0
    sample = bytearray()
    for line in reader.lines():
        if line.undecoded:
            invalid += 1
            sample += line.undecoded[: max(0, _SAMPLE_BYTES - len(sample))]
        elif not line.text.isascii():
            valid += 1
    if invalid <= _INVALID_LINES_PER_VALID * valid:
        return "utf-8"
    if not charset_normalizer.from_bytes(bytes(sample), cp_isolation=["cp1252"]):
        raise InvalidRequest(
            f"{reader.path} is neither Unicode nor cp1252. Save it as UTF-8, or say what it is with encoding= "
            '(--encoding), such as "cp1251" or "shift_jis".'
        )
    return "cp1252"
