import pytest

from mlbase.errors import InputError
from mlbase.io.text import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "\u00d7",
        "\u2122",
        "name: café µJ\n",
        "# coding: cp1252\nœuf\n",
        "a,b\n" * 900 + "€",
    ],
    ids=range(6),
)
def test_even_the_shortest_text_reads_as_it_was_written(text, encoding, tmp_path):
    (tmp_path / "file").write_text(text, encoding, newline="\r\n")
    assert read_text(tmp_path / "file") == text


ROWS = {
    "cp1251": "Это очень хороший фильм,1\nСкучный и длинный сюжет,0\n",  # noqa: RUF001
    "cp1250": "To był świetny film,1\nNudna i długa fabuła się ciągnie,0\n",
    "cp1252": "it\u2019s a \u201cgood\u201d crème brûlée,1\n",
    "cp1253": "Άλλη μια \u201cκαλή\u201d ταινία με ωραία μουσική,1\n",  # noqa: RUF001
    "cp1254": "Çok güzel bir film değil mi,1\nBaşarılı oyuncular ve sağlam bir öykü,1\n",  # noqa: RUF001
    "gbk": "这是一部非常好的电影,1\n情节无聊而且太长,0\n",
    "cp932": "とても良い映画でした,1\n退屈で長い話だった,0\n",
    "cp949": "정말 좋은 영화였습니다,1\n지루하고 긴 이야기,0\n",
}


@pytest.mark.parametrize("english", [0, 30_000])
@pytest.mark.parametrize("encoding", ROWS)
def test_a_regions_own_encoding_is_read_wherever_it_starts(encoding, english, tmp_path):
    text = "text,label\n" + "a good \x1b film,1\n" * english + ROWS[encoding]
    (tmp_path / "file").write_text(text, encoding)
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("words", ["naïve plot", "déjà vu", "così è", "2\u00d73 µm", "£5"])
def test_english_with_a_few_accents_is_western(words, tmp_path):
    text = f"text,label\nthis is the best film of the year,1\n{words},0\nthey say nothing,0\n"
    (tmp_path / "file").write_text(text, "cp1252")
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("кошка\nсобака\n", "cp1251"),  # noqa: RUF001
        ("γάτα\nσκύλος\n", "cp1253"),  # noqa: RUF001
        ("חתול\nכלב\n", "cp1255"),
        ("żółw\nkoń\n", "cp1250"),
    ],
)
def test_two_words_of_another_alphabet_are_not_western(text, encoding, tmp_path):
    (tmp_path / "file").write_text(text, encoding)
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("café\n".encode() * 9 + "naïve\n".encode("cp1252") + b"end\n", "line 10 is not UTF-8"),
        ("café\n".encode() + "déjà vu\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("cafe\n".encode("utf-8-sig") + "déjà\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("très où là ".encode() + "é ".encode("cp1252"), "line 1 is not UTF-8"),
        (ROWS["gbk"].encode()[:-4], "line 2 is not UTF-8"),
        (ROWS["gbk"].encode()[1:], "line 1 is not UTF-8"),
    ],
)
def test_broken_utf8_is_not_read_as_something_else(content, cause, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path / "file")


@pytest.mark.parametrize("content", [bytes(range(256)), "wide".encode("utf-16-le")])
def test_other_bytes_are_refused(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match="is not text"):
        read_text(tmp_path / "file")
