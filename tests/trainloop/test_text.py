import pytest

from trainloop.errors import InputError
from trainloop.io.text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    ["", "\u00d7", "\u2122", "name: café µJ\n", "# coding: cp1252\nœuf\n", "a,b\n" * 900 + "€"],
    ids=range(6),
)
def test_even_the_shortest_text_reads_as_it_was_written(text, encoding, tmp_path):
    (tmp_path / "file").write_text(text, encoding, newline="\r\n")
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("content", [b"\x81\x8d\xff", "wide".encode("utf-16-le")])
def test_other_bytes_are_refused(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match="is not text"):
        read_text(tmp_path / "file")
