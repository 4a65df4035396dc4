import contextlib
import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import npgpt2
from npgpt2.cli import tables
from npgpt2.cli.output import format_csv

WORDS = ["NA", "null", "007", '"', "can't,", "café", '"Yes', 'no"']
HEADER = ["item", "word", "rt"]
ROWS = [[str(i // 4), word, "0350"] for i, word in enumerate(WORDS)]

pytestmark = pytest.mark.usefixtures("reuse_gpt2")


def read_table(text, name):
    return tables.read_table(text, tables.find_header(text, name))


@pytest.fixture
def surprisal(cli, tmp_path):
    """Run the command on a file with this content."""

    def run(text, *flags, name="in.csv"):
        (tmp_path / name).write_text(text, "utf-8")
        return cli("surprisal", tmp_path / name, *flags)

    return run


def get_column(result, name="surprisal"):
    assert result.returncode == 0, result.stderr
    return [row[name] for row in json.loads(result.stdout)]


def approx_surprisals(gpt2, *texts, **options):
    words = [word for text in texts for word in gpt2.surprisal(text, **options)]
    return pytest.approx([word.surprisal for word in words], abs=1e-3)


def to_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        to_csv([HEADER, *ROWS]),
        to_csv([HEADER, *ROWS], delimiter="\t", quoting=csv.QUOTE_ALL),
        to_csv([HEADER, *ROWS], delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None),
        to_csv([HEADER, *ROWS], delimiter="\t", quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\"),
        to_csv([["Word", "", ""], [""] * 3, HEADER, *ROWS[:3], [""] * 3, *ROWS[3:], []], delimiter=";"),
        "sep=;\nStimuli, by word, 2nd list\n" + to_csv([HEADER, *ROWS], delimiter=";"),
        to_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL).replace('","', '", "'),
        to_csv([HEADER, *ROWS], delimiter=";", lineterminator=";;\n"),
        to_csv([HEADER, *ROWS[:3], HEADER, *ROWS[3:]]),
    ],
    ids=["csv", "quoted", "unquoted", "write.table", "excel", "titles", "spaces", "spare", "two files"],
)
def test_table_dialects(text):
    table = read_table(text, "WORD")
    assert (table.header, list(table.rows.values())) == (HEADER, ROWS)


def test_single_column_row_names_and_multiline_cells():
    assert list(read_table("word\n" + "\n".join(WORDS), "word").rows.values()) == [[word] for word in WORDS]
    table = read_table('"word"\t"rt"\n"1"\t"a"\t3\n"2"\t"b"\t4\n', "word")
    assert [row[table.find_column("word")] for row in table.rows.values()] == ["a", "b"]
    assert read_table('word,note\na,"x\ny"\nb,\n', "word").rows == {2: ["a", "x\ny"], 4: ["b", ""]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('"item"\t"word"\t"note"\n"1"\t7\t"The"\t""\n"1.1"\t7\t"cat"\t""\n', ["The", "cat"]),
        ('"item" "word"\n"1" 7 "The"\n"2" 7 "big cat"\n', ["The", "big cat"]),
        ("item,word,rt\n1,The,3,\n2,cat,4,\n", ["The", "cat"]),
        ('item;"RT\n(ms)";word\n1;2;The\n', ["The"]),
        ('item\tword\n1\tHe\n1\t"no"\n', ["He", '"no"']),
        ('item\tword\tnote\n1\tHe\t"hm\n1\tsaid\n1\tno\tok"\n', ["He", "said", "no"]),
    ],
)
def test_the_words_are_found(text, words):
    table = read_table(text, "word")
    assert [row[table.find_column("word")] for row in table.rows.values()] == words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Exp 1,,\nitem,word,rt\n1,The,3\n", "The"),
        ("item, word\n1, The\n1, cat\n", "The cat"),
        ("word\nThe\n\ncat\n", "The cat"),
        ("Word, he said.\nYes, too.", "Word, he said. Yes, too."),
        ("She\nkept\nher\nword\nto\nhim.", "She kept her word to him."),
    ],
)
def test_table_is_distinguished_from_prose(surprisal, text, words):
    result = surprisal(text, "--json", *["--one-text"] * ("item" in text), name="in.txt")
    assert (get_column(result, "word"), result.stderr) == (words.split(), "")


@pytest.mark.parametrize("text", ["In the beginning was the\nword\nalone", "item\ttoken\n1\tThe\n1\tcat"])
def test_ambiguous_table_or_prose_is_rejected(surprisal, text):
    result = surprisal(text, name="in.txt")
    assert (result.returncode, "--word-column" in result.stderr, "--one-text" in result.stderr) == (
        2,
        True,
        True,
    )
    assert get_column(surprisal(text, "--one-text", "--json", name="in.txt"), "word") == text.split()


@pytest.mark.parametrize(
    ("header", "row"),
    [
        (",item,word", "{0},1,{1}"),
        (",word", "{0},{1}"),
        (",,word", "a,b,{1}"),
        ("word,,", "{1},x,y"),
        ("word", "{1}"),
    ],
)
def test_the_word_word_is_no_header(surprisal, header, row):
    words = ["She", "kept", "her", "word", "to", "him."]
    text = "\n".join([header, *(row.format(*cells) for cells in enumerate(words))])
    assert get_column(surprisal(text, "--one-text", "--json"), "word") == words


CELLS = st.text('ab ,;\t"\\é', min_size=1).filter(str.strip)


@given(st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1), st.sampled_from(",;\t"))
def test_csv_round_trip(rows, delimiter):
    assert list(read_table(to_csv([HEADER, *rows], delimiter=delimiter), "word").rows.values()) == rows


@given(st.lists(st.sampled_from(["word", "a", "1", '"', "\\", ",", ";", "\t", "\n", " ", "\0"])).map("".join))
def test_any_text_is_parsed_or_rejected(text):
    with contextlib.suppress(npgpt2.Error):
        if tables.find_header(text, "word"):
            table = read_table(text, "word")
            assert {len(row) for row in table.rows.values()} <= {len(table.header)}


def test_no_cell_can_run_as_a_formula():
    formulas, literals = (
        ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", " =A1"],
        ["-3.5", "+1e3", "-0,5", "-", "--", "=", "a=b"],
    )
    [line] = format_csv([formulas + literals], "\t", verbatim=False)
    assert line[:-1].split("\t") == [f"'{cell}" for cell in formulas] + literals


def test_formula_escaping_is_reported_once_and_optional(surprisal):
    table = "condition,word\n+wh,Who\n+wh,left?\n"
    marked, verbatim = surprisal(table, "--one-text"), surprisal(table, "--one-text", "--verbatim")
    assert (marked.stdout.count("\n'+wh,"), marked.stderr.count("--verbatim")) == (2, 1)
    assert (verbatim.stdout, verbatim.stderr) == (marked.stdout.replace("'", ""), "")


@pytest.mark.parametrize(
    ("delimiter", "cells", "decimal"),
    [
        ("\t", ["310,5", "295"], ","),
        ("\t", ["1,234", "2,500"], ","),
        ("\t", ["1,234", "987"], "."),  # thousands
        (",", ["310,5", "295"], ","),
        (",", ["1,234", "2,500"], "."),
        (";", ["310.5", "295"], "."),
        (";", ["310", "295"], ","),
    ],
)
def test_decimal_separator_follows_the_table(surprisal, delimiter, cells, decimal):
    table = to_csv([["word", "rt"], ["If", cells[0]], ["3.5", cells[1]]], delimiter=delimiter)
    result = surprisal(table, "--one-text")
    _, first, _ = csv.reader(io.StringIO(result.stdout), delimiter=delimiter)
    assert (first[2][:3], result.stderr) == (f"5{decimal}3", "")


def test_output_has_the_input_rows_with_scores(cli, gpt2, tmp_path):
    (tmp_path / "in.csv").write_text(to_csv([HEADER, *ROWS, ["1", "", "=x"]]), "utf-8")
    assert (
        cli("surprisal", tmp_path / "in.csv", "--group-by", "item", "-o", tmp_path / "out.csv").returncode
        == 0
    )
    header, *rows, blank = csv.reader(io.StringIO((tmp_path / "out.csv").read_text("utf-8")))
    assert (header, [row[:3] for row in rows]) == ([*HEADER, "surprisal", "uncorrected"], ROWS)
    assert blank == ["1", "", "'=x", "", ""]
    for item in (0, 1):
        expected = [word.surprisal for word in gpt2.surprisal(" ".join(WORDS[4 * item : 4 * item + 4]))]
        assert [float(row[3]) for row in rows[4 * item : 4 * item + 4]] == pytest.approx(expected, abs=1e-3)
    assert get_column(cli("surprisal", tmp_path / "in.csv", "--one-text", "--json"), "rt")[-1] == "=x"


@pytest.mark.parametrize(
    ("encoding", "bom"), [("utf-8", "\ufeff"), ("cp1252", ""), ("utf-16", ""), ("utf-16-le", "\ufeff")]
)
def test_output_keeps_encoding_and_bom(cli, tmp_path, encoding, bom):
    (tmp_path / "in.csv").write_bytes(f"{bom}Wort;Zeit\r\nIf;1,5\r\né;2\r\n".encode(encoding))
    flags = ["--encoding", encoding, "--one-text"]
    cli("surprisal", tmp_path / "in.csv", "--word-column", "wort", "-o", tmp_path / "out.csv", *flags)
    data = (tmp_path / "out.csv").read_bytes()
    assert data.startswith(f"{bom}Wort;Zeit;surprisal;uncorrected\nIf;1,5;5,3".encode(encoding))
    assert "\né;" in data.decode(encoding)


def test_plain_text(cli, tmp_path):
    (tmp_path / "in.txt").write_text("If you\n\nIf so, word, then\n")
    whole = json.loads(cli("surprisal", tmp_path / "in.txt", "--json").stdout)
    lines = json.loads(cli("surprisal", tmp_path / "in.txt", "--json", "--lines").stdout)
    assert [row["word"] for row in whole] == ["If", "you", "If", "so,", "word,", "then"]
    assert lines[2]["surprisal"] == pytest.approx(whole[0]["surprisal"], abs=1e-3) != whole[2]["surprisal"]
    assert [row["text"] for row in lines] == ["1", "1", "3", "3", "3", "3"]


def test_punctuation_in_a_row_of_its_own(surprisal, gpt2):
    table = "word\nThe\ndog\nchased\na\nball\n.\n"
    assert get_column(surprisal(table, "--json"), "uncorrected")[-1] == pytest.approx(5.14, abs=0.005)
    assert get_column(surprisal(table, "--json", "--join-with", " "), "uncorrected")[-1] == pytest.approx(
        9.79, abs=0.005
    )
    chinese = get_column(surprisal("word\n我们 \n的\n高兴\n", "--json", "--join-with", ""))
    assert sum(chinese) == pytest.approx(-gpt2.score("我们的高兴").total, abs=1e-3)


def test_a_sentence_in_each_row(surprisal, gpt2):
    table = 'item,Sentence,word\n7,"Yes, it is.",is\n8,,\n9,A dog .,dog\n'
    result = surprisal(table, "--sentence-column", "sentence", "--json")
    rows = json.loads(result.stdout)
    assert list(rows[0]) == ["item", "word", "position", "Sentence_word", "surprisal", "uncorrected"]
    assert ["".join(list(row.values())[:4]) for row in rows[2:5]] == ["7is3is.", "8", "9dog1A"]
    assert [row["surprisal"] for row in rows if row["position"]] == approx_surprisals(
        gpt2, "Yes, it is.", "A dog ."
    )
    alone = surprisal('sentence\n"Yes, it\nis."\nA dog\n', "--sentence-column", "sentence", "--json")
    assert get_column(alone, "text") == ["1", "1", "1", "2", "2"]


def test_a_context_in_each_row(surprisal, gpt2):
    table = "context,word\nThe dog chased a ,ball\nThe cat saw a,bird flying\n,If\n"
    ball, bird, first = get_column(surprisal(table, "--context-column", "context", "--json"))
    *_, expected = gpt2.surprisal("The dog chased a ball")
    region = gpt2.surprisal("bird flying", "The cat saw a")
    assert [ball, bird, first] == pytest.approx(
        [expected.surprisal, sum(word.surprisal for word in region), 5.35], abs=1e-3
    )
    both = surprisal(table, "--context-column", "context", "--sentence-column", "word", "--json")
    assert get_column(both)[1:3] == approx_surprisals(gpt2, "bird flying", context="The cat saw a")
    assert "--context-column context" in surprisal(table).stderr


HORSE, DOG = "The horse raced past the barn fell.", "A dog barked at it."


def make_rows(text, *cells):
    """The cells, then the position and the word."""
    return [[*cells, position, word] for position, word in enumerate(text.split(), 1)]


def drop_positions(rows):
    return [[*row[:-2], row[-1]] for row in rows]


def sort_by_word(rows):
    return sorted(rows, key=lambda row: row[-1])


TWO_ITEMS = make_rows(HORSE, 1) + make_rows(DOG, 2)
TWO_SUBJECTS = (
    make_rows(HORSE, "s1", 1) + make_rows(DOG, "s1", 2) + make_rows(HORSE, "s2", 1) + make_rows(DOG, "s2", 2)
)
INTERLEAVED = sorted(TWO_SUBJECTS, key=lambda row: row[1:3])
CLOZE = [[1, "She spread the bread with", word] for word in ("butter", "socks")]
CLOZE += [[2, "He drank a cup of", word] for word in ("tea", "nails")]
TWO_CONDITIONS = make_rows(HORSE, 1, "reduced") + make_rows("The horse that was raced fell", 1, "full")
TWO_SENTENCES_INTERLEAVED = sorted(make_rows(HORSE, 1, "a") + make_rows(DOG, 1, "b"), key=lambda row: row[2])


@pytest.mark.parametrize(
    ("header", "body", "flags", "advice"),
    [
        ("position word", sort_by_word(make_rows(HORSE)), "", "--order-by position"),
        ("zone word", sort_by_word(make_rows(HORSE)), "--one-text", "--order-by zone"),
        ("Nr word", make_rows(HORSE)[::-1], "", "--order-by Nr"),
        ("item w word", sort_by_word(TWO_ITEMS), "--group-by item", "--order-by w"),
        ("item pos word", sort_by_word(TWO_ITEMS), "", "--group-by item"),
        ("item pos word", TWO_ITEMS, "--order-by pos", "--group-by item"),
        (
            "item word",
            drop_positions(TWO_ITEMS),
            "",
            "--group-by item; if the rows really are one text, give --one-text",
        ),
        (
            "n word",
            drop_positions(make_rows("the dog ran", 1) + make_rows("a cat sat", 2)),
            "",
            "--group-by n",
        ),
        ("item word", [[1, "The"], ["", "dog"], [2, "A"], ["", "cat"]], "", "--group-by item"),
        (
            "kind word",
            drop_positions(make_rows(DOG, "a") + make_rows(HORSE, "b") + make_rows("No.", "a")),
            "",
            "--group-by kind",
        ),
        ("VP item word", drop_positions(TWO_SUBJECTS), "--group-by item", "--group-by VP"),
        ("VP item word", drop_positions(INTERLEAVED), "--group-by item", "--group-by VP"),
        ("VP item word", drop_positions(TWO_SUBJECTS), "--group-by VP", "--group-by item"),
        ("VP item zone word", INTERLEAVED[1:], "--group-by item --order-by zone", "--group-by VP"),
        ("item cond word", drop_positions(TWO_CONDITIONS), "--group-by item", "--group-by cond"),
        ("item cond zone word", sort_by_word(TWO_CONDITIONS), "--group-by item", "--group-by cond"),
        ("item word", drop_positions(TWO_ITEMS * 2), "--group-by item", "comes again at line 14"),
        ("item context word", CLOZE, "", "--context-column context"),
        ("item lead word", CLOZE, "--group-by item", "--context-column lead"),
        ("item context word", CLOZE[:2] * 3, "--group-by item", "--context-column context"),
        (
            "item cond word",
            drop_positions(sorted(TWO_CONDITIONS, key=lambda row: row[2])),
            "--group-by item",
            "by cond",
        ),
        ("position word", [["w3", "ran"], ["w1", "The"], ["w2", "dog"]], "", "--order-by position"),
        (
            "region word",
            [["subject", "Dogs"], ["end", "ran"]],
            "--order-by region",
            "--order-by takes plain numbers",
        ),
        ("zone word", [[1, "A"], ["NA", "dog"]], "--order-by zone", "line 3 has 'NA'"),
        (
            "rt word",
            [[310, "The"], [295, "dog"]],
            "",
            "--group-by for the columns that identify a text ('rt')",
        ),
        ("position word", make_rows(HORSE), "--order-by position", "--one-text"),
        ("item lead word", [[1, "He drank", "tea"], [2, "She ate", "it"]], "--group-by item", "column lead"),
        ("item context word", CLOZE[:2] * 3, "--group-by context", "--context-column context"),
        ("sentence pos word", TWO_ITEMS, "--one-text --order-by pos", "--order-by has distinct values"),
        ("item zone word", sorted(TWO_ITEMS, key=lambda row: row[1]), "--group-by item", "--order-by"),
        ("word_id word", make_rows(HORSE) + make_rows(DOG), "", "'word_id' repeats"),
        ("item k word", make_rows(HORSE, 1) + make_rows(DOG, 1)[1:], "--group-by item", "'k' repeats"),
        ("Nr word", make_rows(HORSE)[::-1], "--one-text", "--order-by Nr"),
        ("sentence zone word", sort_by_word(TWO_ITEMS), "--one-text", "--order-by zone"),
        ("item cond word", drop_positions(TWO_SENTENCES_INTERLEAVED), "--group-by item", "--group-by cond"),
        ("item token", drop_positions(make_rows("She kept her word to him.", 1)), "", "--word-column"),
        (
            "item word",
            drop_positions(TWO_ITEMS),
            "--context-column item --group-by item",
            "leave out --group-by",
        ),
    ],
)
def test_ambiguous_grouping_is_rejected(surprisal, header, body, flags, advice):
    result = surprisal(to_csv([header.split(), *body]), *flags.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert advice in result.stderr


@pytest.mark.parametrize(
    "format_key",
    [
        str,
        "w{}".format,
        "w-{}".format,
        "{},5".format,
        "{}e3".format,
        "{}.250".format,
        lambda n: f"crit{n - 4:+}",
        lambda n: str(n / 8).lstrip("0"),
        lambda n: f"{n / 8 - 1:g}".replace(".", ","),
    ],
)
def test_order_by_sorts_texts_and_keeps_output_order(surprisal, gpt2, format_key):
    text = f"{HORSE} {DOG}"
    body = sort_by_word(make_rows(text))
    table = to_csv([["onset", "word"], *([format_key(position), word] for position, word in body)])
    result = surprisal(table, "--one-text", "--order-by", "onset", "--json")
    assert get_column(result, "word") == [word for _, word in body]
    assert [value for _, value in sorted(zip(body, get_column(result), strict=True))] == approx_surprisals(
        gpt2, text
    )


@pytest.mark.parametrize(
    "keys",
    [
        ["0.9s", "1.25s", "1.5s"],
        ["0:00.12", "0:00.48", "0:00.9"],
        ["900", "1,250", "1,500"],
        ["900", "1.250", "1.500"],
        ["900", "1 250", "1 500"],
        ["0.5", "1,250", "2,500.5"],
        ["\u22123", "\u22122", "\u22121"],
        ["t1.12", "t1.48", "t1.9"],
        ["1.1", "1.2", "1.10"],
        ["1_9", "1_10", "2_1"],
        ["a1", "b1", "b2"],
        ["1", "nan", "3"],
        ["1", "", "3"],
    ],
    ids="|".join,
)
def test_order_by_rejects_anything_but_distinct_plain_numbers(surprisal, keys):
    table = to_csv([["onset", "word"], *zip(keys, ["The", "dog", "ran."], strict=True)])
    result = surprisal(table, "--one-text", "--order-by", "onset")
    assert result.returncode == 2
    assert "'onset'" in result.stderr and "--order-by" in result.stderr


@pytest.mark.parametrize("delimiter", ",;\t ")
def test_unquoted_na_among_quoted_strings_is_an_empty_cell(surprisal, gpt2, delimiter):
    table = '"item"|"word"\n1|"The"\n1|NA\n1|"NA"\n1|"a,NA,b"\n'.replace("|", delimiter)
    first, missing, *others = get_column(surprisal(table, "--group-by", "item", "--json"))
    assert missing is None
    assert [first, *others] == approx_surprisals(gpt2, "The NA a,NA,b")


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("lists", [["1", "2,4", "3"], ["1,2", "2,4", "3,4"]])
def test_list_cells_beside_decimal_points_are_not_decimal_commas(surprisal, delimiter, lists):
    body = zip(["If", "you", "were"], ["310.5", "295.25", "330.1"], lists, strict=True)
    result = surprisal(to_csv([["word", "rt", "fixations"], *body], delimiter=delimiter), "--one-text")
    _, first, *_ = csv.reader(io.StringIO(result.stdout), delimiter=delimiter)
    assert float(first[3]) == pytest.approx(5.35, abs=1e-3)


def test_order_by_columns_do_not_divide_a_text(surprisal, gpt2):
    body = make_rows(HORSE, 1, 1) + make_rows(DOG, 1, 2)
    table = to_csv([["story", "sentence", "position", "word"], *body])
    result = surprisal(table, "--group-by", "story", "--order-by", "sentence,position", "--json")
    assert get_column(result) == approx_surprisals(gpt2, f"{HORSE} {DOG}")


def test_one_text_overrides_a_dividing_column(surprisal, gpt2):
    result = surprisal(to_csv([["sentence", "position", "word"], *TWO_ITEMS]), "--one-text", "--json")
    assert (get_column(result), result.stderr) == (approx_surprisals(gpt2, f"{HORSE} {DOG}"), "")


ORDINARY = {  # for HORSE and then DOG
    "rt": "310 295 295 402 350 NA 610 288 301 333 333 420",
    "pos": "DT NN VBN IN DT NN VBD DT NN VBD IN PRP",
    "POS": "AT0 NN1 VVN PRP AT0 NN1 VVD AT0 NN1 VVD PRP PNP",
    "class": "F C C F F C C F C C F F",
    "length": "3 5 5 4 3 4 5 1 3 6 2 3",
    "fixations": "0 1 2 0 0 1 3 0 1 1 0 1",
    "critical": "0 0 0 0 0 0 1 0 0 1 0 0",
    "row": "0 1 2 3 4 5 6 7 8 9 10 11",
}
BY_SENTENCE = {"item": "1 1 1 1 1 1 1 2 2 2 2 2", "condition": "a a a a a a a b b b b b"}


@pytest.mark.parametrize(
    ("more", "flags", "texts"),
    [
        ({}, "--one-text", [f"{HORSE} {DOG}"]),
        (BY_SENTENCE | {"region": "1 1 2 2 3 3 3 1 1 2 2 2"}, "--group-by item", [HORSE, DOG]),
        (BY_SENTENCE | {"zone": "1 2 3 4 5 6 7 1 2 3 4 5"}, "--group-by item,condition", [HORSE, DOG]),
        (
            {
                "Text_ID": "1 " * 12,
                "Word_Number": "2 3 4 5 6 7 8 9 10 11 12 13",
                "Sentence_Number": BY_SENTENCE["item"],
                "Word_In_Sentence_Number": "2 3 4 5 6 7 8 1 2 3 4 5",
            },
            "--group-by Text_ID",
            [f"{HORSE} {DOG}"],
        ),
    ],
)
def test_ordinary_tables_are_scored_without_a_message(surprisal, gpt2, more, flags, texts):
    columns = ORDINARY | more | {"word": " ".join(texts)}
    body = zip(*map(str.split, columns.values()), strict=True)
    result = surprisal(to_csv([columns, *body]), "--json", *flags.split())
    assert (get_column(result), result.stderr) == (approx_surprisals(gpt2, *texts), "")


def test_position_gaps_are_reported(surprisal):
    result = surprisal(to_csv([["zone", "word"], *make_rows(HORSE)[:3], *make_rows(HORSE)[4:]]), "--one-text")
    assert (result.returncode, "'zone' has 1 gap" in result.stderr) == (0, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,token\n1,a\n", "--word-column"),
        ("text,word\n1,a\n", "no column named 'item'"),
        ("item,word,word\n1,a,b\n", "more than one"),
        ("item,word\n1,a\n1,can't,\n", "line 3"),
        ("item,word\n1,a\n,b\n", "line 3 has no 'item'"),
        ('"item","word"\n1,"a\n1,b\n', "line 2"),
        ("item,word,surprisal\n1,a,2\n", "already"),
        ("item,word\n", "no words"),
    ],
)
def test_rejected_table_leaves_the_output_unchanged(cli, tmp_path, text, message):
    (tmp_path / "in.csv").write_text(text)
    (tmp_path / "out.csv").write_text("before")
    result = cli("surprisal", tmp_path / "in.csv", "--group-by", "item", "-o", tmp_path / "out.csv")
    assert (result.returncode, message in result.stderr, (tmp_path / "out.csv").read_text()) == (
        2,
        True,
        "before",
    )


def test_a_failure_while_scoring_leaves_no_file(cli, tmp_path):
    (tmp_path / "in.txt").write_text("a")
    assert cli("surprisal", tmp_path / "in.txt", "--stride", 0, "-o", tmp_path / "out.csv").returncode == 2
    assert [path.name for path in tmp_path.iterdir()] == ["in.txt"]
