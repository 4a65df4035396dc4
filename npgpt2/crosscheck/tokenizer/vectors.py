"""Test vectors, which are texts with their expected ids: write them, and read a port's ids for them.

A port is another implementation of GPT-2, and a dump is a set of its tensors.
No text is empty or holds a zero byte, so each is a C string. Every Unicode version in use puts their
characters in the same classes. Ports store these texts and their ids, so the list and its order are fixed.
"""

import json
import numbers
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from npgpt2.errors import InputError, collapse_whitespace
from npgpt2.files import Chunks, PathLike, decode_file
from npgpt2.tokenizer import Tokenizer
from npgpt2.validation import is_number

TEXT_SUFFIXES = (".txt", ".json", ".jsonl", ".csv", ".tsv")
MAX_FILE_BYTES = 10_000_000
# Texts that are often misencoded, by kind. The simplest of each kind are first, as the report shows those.
TEXTS: dict[str, Sequence[str]] = {
    "common-words": (
        "Hello world",
        "a",
        " the",
        "The train left the station before dawn.",
        "she said that the house was on the other side of the river",
        "Once more, with feeling",
    ),
    "rare-words": (
        "unsharpenable",
        " thistledown",
        "a marmoset unbuttoned the tarpaulin",
        "Wenceslas outmanoeuvred Quetzalcoatl",
        "hexachlorocyclohexane and dimethyltryptamine",
        "readAllBytesFromSocket parseHTTPHeader",
        "SHOUTING IN CAPITALS, aNd In MiXeD cAsE",
        "qzxwvk jjqy bcdfg",
        "thequickestwaytolosethespacesbetweenwordsistoleavethemout",
    ),
    "repeats": (
        "aaaaa",
        "hahahahaha",
        "sooooooo goooood",
        "banana bandana mississippi",
        "." * 11,
        "=" * 37 + " " + "-" * 70,
        "ab" * 150,
    ),
    "contractions": (
        "don't",
        "it's",
        "I'm sure we've said they'll go, you're right, he'd won",
        "DON'T, IT'S, WE'LL, I'M, YOU'RE, I'VE, HE'D",
        "O'Sullivan and O'Reilly met D'Artagnan at O'Toole's",
        "'twas 'sixty 'most 'really 'very 'llama 'dear",
        "the dogs' bowls at five o'clock",
        "''s '''t ?'d 's",
        "shouldn't've 1990's",
    ),
    "numbers": (
        "42",
        "1234567890",
        "in 1999, 2000 and 20001",
        "3.14159 -0.5 +7 1e-10 1,000,000.00",
        "R2D2 x86 4th 0xFF mp3s",
        "000000000000000000001",
        "12:30pm on 2031-07-04",
    ),
    "punctuation": (
        "Well, yes.",
        'He said, "Stop!" (and left).',
        "what?!... no -- really?",
        "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
        "snake_case __init__ _x",
        "if (a[i] != b->c) { return &d; } // why",
        "https://example.org/a_b?q=1&r=%20#top",
        "C:\\new\\table \\n \\u0041",
        "# ## #version <| |> <|end",
    ),
    "white-space": (
        "two  spaces",
        " ",
        "  leading",
        "trailing ",
        "trailing   ",
        "one\ntwo",
        "one\n\ntwo",
        "one\n\n\ntwo\n\n",
        "\n\n",
        "end.\n\n Next \n line",
        "tab\tand\t\ttabs \t mixed",
        "windows\r\nline\r\n\r\nends\r",
        "def f():\n    if x:\n        return  1\n",
        "a" + " " * 40 + "b",
        "form\x0cfeed\x0b\x0bvertical",
    ),
    "control-characters": (
        "bell\x07",
        "\x1b[1mbold\x1b[0m",
        "\x01\x02 \x7f del\x7f",
    ),
    "accents": (
        "café",
        " naïve résumé",
        "él está aquí, señor",
        "Über die Straße in München",
        "São Paulo, ação, français",
        "Ångström, smørrebrød, Þórður",
        "Łódź, Dvořák, İstanbul, Việt",
        "cafe\u0301's n\u0303",  # combining accents
        "é's l'été",
        "Ġ Ċ ĠĠthe",  # a space and a line feed in vocabulary files
    ),
    "other-scripts": (
        "Привет, мир!",
        "Καλημέρα κόσμε.",
        "今天天气很好。我们走吧！",
        "これは「テスト」です。カタカナー、",
        "안녕하세요 여러분",
        "مرحبا، يا صديقي",
        "שלום לכם",
        "नमस्ते दुनिया",
        "สวัสดีครับ",
        "GPUで動くmodel",
    ),
    "symbols": (
        "it’s “fine” — isn’t it…",
        "£5, €10, ¥300 at 20°C ±2",
        "x² + ½ = ① Ⅳ ٣٤ １２",
        "2½ 10² 3¼",
        "© ® ™ § ¶ → ≠ ∞ ██",
        "ﬁne Ｗｉｄｅ µm",
        "\ufffd lost \ufffd\ufffd",
    ),
    "emoji": (
        "🙂",
        "good 👍🏽 job🎉🎉",
        "👩\u200d🔬 ❤\ufe0f 🇳🇴",
        "𝐛𝐨𝐥𝐝 𠮷",
    ),
    "unusual-spaces": (
        "no\xa0break",
        "wide \xa0 \xa0gap\xa0\xa0\xa0here",
        "em\u2003space\u3000\u3000ideographic.\u2009",
        "next\x85line\u2028and\n\n\u2029paragraph",
        "zero\u200bwidth soft\xadhyphen",
        "\ufeffmarked",
    ),
}
SPECIAL_KIND = "special-tokens"


class Vector(NamedTuple):
    kind: str
    text: str
    ids: list[int]


def build_vectors(tokenizer: Tokenizer) -> list[Vector]:
    """Return a vector for each test text that `tokenizer` can encode, then for its added tokens."""
    added = sorted(tokenizer._spec.added, key=lambda token: (token.id != tokenizer.eot_id, token.id))
    tokens = [token.content for token in added[:8]]
    special = [text for token in tokens for text in (f"one{token}two", f"one {token} two\n\n{token}{token}")]
    vectors = []
    for kind, texts in (TEXTS | {SPECIAL_KIND: special}).items():
        for text in texts:
            with suppress(InputError):  # a small vocabulary may lack some bytes
                vectors.append(Vector(kind, text, tokenizer.encode(text)))
    if not vectors:
        raise InputError("this tokenizer can encode none of the test texts")
    return vectors


def build_vector_files(tokenizer: Tokenizer) -> dict[str, Chunks]:
    """Return the content of two files of `tokenizer`'s vectors, by file name: JSON, and text for scanf.

    A line of the text file holds the kind, a count and the text's bytes, then a count and the ids.
    """
    lines, entries = [], []
    for vector in build_vectors(tokenizer):
        text, ids = vector.text.encode(), vector.ids
        lines.append(" ".join(map(str, [vector.kind, len(text), *text, len(ids), *ids])) + "\n")
        entries.append(json.dumps(vector._asdict()))
    as_json = "[\n" + ",\n".join(entries) + "\n]\n"
    return {"tokenizer_vectors.txt": ["".join(lines).encode()], "tokenizer_vectors.json": [as_json.encode()]}


def holds_token_ids(source: Any) -> bool:
    """Return whether `source` gives token ids instead of a dump: it is a list, a function or a text file."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, list | tuple) or callable(source)
    if not os.path.isfile(source):  # noqa: PTH113 (pathlib raises on too long a name)
        return False
    if Path(source).suffix.lower() in TEXT_SUFFIXES:
        return True
    with suppress(OSError), Path(source).open("rb") as file:
        return bool(re.fullmatch(rb"(\xef\xbb\xbf)?[-\d\s,;\[\]]+", file.read(64)))
    return False


def read_port_ids(source: Any, texts: list[str]) -> list[list[int]]:
    """Return a port's token ids for each of `texts`.

    `source` is the path of a text file of ids, a list of lists of ids, or a function that encodes one text.
    """
    if isinstance(source, str | os.PathLike):
        rows = _read_id_file(source, len(texts))
    else:
        provided = map(source, texts) if callable(source) else source
        rows = [_to_id_list(text_number, row) for text_number, row in enumerate(provided, 1)]
    if len(rows) != len(texts):
        raise InputError(
            f"there are ids for {len(rows)} texts, but this tokenizer has {len(texts)} vectors: "
            "give a row of ids for each line of its tokenizer_vectors.txt, in order"
        )
    return rows


def _to_id_list(text_number: int, row: Any) -> list[int]:
    """Return the token ids `row` as a list of ints. `text_number` is for the error message."""
    row = row.tolist() if hasattr(row, "tolist") else row
    if not isinstance(row, list | tuple) or not all(is_number(id, numbers.Integral) for id in row):
        raise InputError(
            f"expected a list of token ids for text {text_number}, got {collapse_whitespace(repr(row)):.60}"
        )
    return list(map(int, row))


def _read_id_file(path: PathLike, row_count: int) -> list[list[int]]:
    """Return the rows of token ids in `path`. Drop empty rows if there are more than `row_count` rows."""
    if (size := Path(path).stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{path} has {size:,} bytes, and the limit for token ids is {MAX_FILE_BYTES:,}")
    text = decode_file(path, Path(path).read_bytes())
    if not text.strip():
        raise InputError(f"{path} is empty: it should hold a line of token ids for each text")
    for number, line in enumerate(text.split("\n"), 1):
        for word in re.findall(r"[^\s,;\[\]]+", line):
            if not re.fullmatch("-?[0-9]{1,20}", word):
                raise InputError(f"{path}: line {number} holds {word!r:.40}, but should hold only token ids")
    lines = re.findall(r"\[([^\[\]]*)\]", text) or text.removesuffix("\n").split("\n")
    rows = [[int(word) for word in re.findall("-?[0-9]+", line)] for line in lines]
    # An empty row is a text that got no ids, unless there are too many rows.
    while len(rows) > row_count and not rows[-1]:
        rows.pop()
    return rows if len(rows) <= row_count else list(filter(None, rows))
