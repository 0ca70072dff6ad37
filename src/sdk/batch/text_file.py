"""Opens a text input: checks that it is text, and decides its encoding."""

import codecs
import re
from pathlib import Path

import chardet

from ...errors import InvalidRequest
from .formats.text_reader import TextReader, first_bytes, unicode_encoding

_NOT_TEXT = {
    b"\x1f\x8b": "compressed twice",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "compressed with xz",
    b"PK\x03\x04": "a workbook or a zip file",
    b"PAR1": "Parquet",
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password",
    b"BZh91AY&": "compressed with bzip2",
    b"ARROW1\0": "an Arrow (Feather) file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"SQLite format 3\0": "an SQLite database",
    b"Obj\x01": "an Avro file",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"\x93NUMPY": "a NumPy array",
    b"%PDF-": "a PDF document",
}
_SAMPLE_BYTES = 2**13
_NON_ASCII = re.compile(rb"[\x80-\xff].{0,200}")
# Text in a code page is seldom valid UTF-8, so even a few valid non-ASCII lines mean a damaged UTF-8 file.
_INVALID_LINES_PER_VALID = 10
_ERAS = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_MAC | chardet.EncodingEra.DOS
# With fewer kinds of non-ASCII byte, the plain words around them outweigh them, and any code page seems to fit.
_ENOUGH_KINDS = 5


def open_text(path: Path, encoding: str | None) -> TextReader:
    """Without an `encoding`, the file is taken for Unicode."""
    if not path.is_file():
        raise InvalidRequest(f"{path} is not a file. A job reads its input more than once, so it can't be a pipe.")
    start = first_bytes(path)
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InvalidRequest(f"{path} is {kind}, not text. Save it as JSON Lines, CSV, Parquet, Arrow or .xlsx.")
    if not encoding:
        return TextReader(path, unicode_encoding(path))
    try:
        "".encode(encoding)
    except (LookupError, TypeError):
        raise InvalidRequest(f'encoding={encoding!r} is unknown. Give one such as "cp1251" or "utf-8".') from None
    return TextReader(path, codecs.lookup(encoding).name)


def detect_encoding(reader: TextReader, eras: chardet.EncodingEra = _ERAS) -> str:
    """A file that is not Unicode must look like cp1252, which Excel writes for Western languages, or is refused."""
    if reader.encoding != "utf-8":
        return reader.encoding
    valid = invalid = 0
    sample, used = bytearray(), set[int]()
    for line in reader.lines():
        if found := _NON_ASCII.search(line.undecoded):
            invalid += 1
            used.update(line.undecoded)
            if len(sample) < _SAMPLE_BYTES:
                sample += line.undecoded[max(0, found.start() - 100) : found.end()]
        elif not line.text.isascii():
            valid += 1
    if invalid <= _INVALID_LINES_PER_VALID * valid:
        return "utf-8"
    alphabet = bytes(sorted(used))
    if sum(byte > 0x7F for byte in alphabet) < _ENOUGH_KINDS:
        sample = bytearray(b" %b " % b" ".join(word for word in re.split(rb'[\s,;"|]', sample) if not word.isascii()))
    guess = chardet.detect(bytes(sample), encoding_era=eras)["encoding"]
    # Code pages overlap, so the detector may name another that reads this file's bytes just as cp1252 does.
    if not guess or alphabet.decode(guess, "replace") != alphabet.decode("cp1252", "replace"):
        raise InvalidRequest(
            f"{reader.path} is not Unicode, and {f'looks like {guess}, not' if guess else 'does not look like'} "
            'cp1252. Save it as UTF-8, or say what it is with encoding= (--encoding), such as "cp1252" or "shift_jis".'
        )
    return "cp1252"


def is_misread_utf8(text: str) -> bool:
    """Returns whether text that was read as cp1252 has bytes past ASCII, all of which are valid UTF-8."""
    try:
        return not text.isascii() and bool(text.encode("cp1252").decode())
    except UnicodeError:
        return False
