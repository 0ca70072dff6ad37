"""Which files that are not Unicode are read as cp1252. The oracle is the text that each file was written from."""

import pytest

from headrace import InvalidRequest
from headrace.sdk.batch.text_file import detect_encoding, open_text
from tests.sdk.legacy_texts import OTHERS, WESTERN, tables


@pytest.fixture
def read(tmp_path):
    """Returns a file's text, or None if it is refused."""

    def read(content):
        (tmp_path / "a.csv").write_bytes(content)
        try:
            return content.decode(detect_encoding(open_text(tmp_path / "a.csv", None)), "replace")
        except InvalidRequest as error:
            assert "encoding=" in str(error)
            return None

    return read


@pytest.mark.parametrize("encoding", ["mac_roman", "cp850", *OTHERS])
def test_another_code_page_is_never_garbled(read, encoding):
    for texts in [OTHERS[encoding]] if encoding in OTHERS else WESTERN.values():
        for _, content in tables(texts, encoding, (3, 20)):
            assert read(content) in (None, content.decode(encoding))


@pytest.mark.parametrize("language", WESTERN)
def test_an_ordinary_file_in_cp1252_is_read(read, language):
    for _, content in tables(WESTERN[language], "cp1252", (6, 60)):
        assert read(content) == content.decode("cp1252")
