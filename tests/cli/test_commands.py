import errno
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from npgpt2.cli.dispatch import COMMANDS

TURING = "Alan Turing theorized that computers would one day become"

pytestmark = pytest.mark.usefixtures("reuse_gpt2")


def test_generate_streams_the_prompt_and_its_continuation(shell):
    result = shell("generate", TURING, "-n", 8)
    assert (result.stdout.decode(), result.stderr) == (
        f"{TURING} the most powerful machines on the planet.\n",
        b"",
    )


@pytest.mark.parametrize("prompt", ["123", "-n", ""])
def test_a_prompt_is_text(cli, gpt2, prompt):
    fields = json.loads(cli("generate", "-n", 2, "--json", "--", prompt).stdout)
    assert list(fields) == ["prompt", "text", "ids", "logprobs", "finish_reason"]
    assert fields["ids"] == gpt2.generate(prompt, 2).ids


@pytest.mark.parametrize(
    "command",
    [
        ["generate", "-n", 2, "-f"],
        ["generate", "--lines", "-n", 2, "-f"],
        ["score", "-f"],
        ["perplexity"],
        ["surprisal"],
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_bom_and_crlf_change_nothing(cli, tmp_path, command, encoding):
    (tmp_path / "clean").write_bytes("A café\nThe dog\n".encode())
    (tmp_path / "saved").write_bytes("\ufeffA café\r\nThe dog\r\n".encode(encoding))
    clean, saved = (
        cli(*command, tmp_path / "clean"),
        cli(*command, tmp_path / "saved", "--encoding", encoding),
    )
    assert (clean.returncode, clean.stdout) == (0, saved.stdout)


def test_lines_are_processed_in_order(cli, gpt2, tmp_path):
    texts = ["A rather longer line", "=1+1", "The"]
    (tmp_path / "lines").write_text("\n\n".join(texts))
    generated = map(
        json.loads, cli("generate", "--lines", "-n", 3, "-f", tmp_path / "lines").stdout.splitlines()
    )
    assert [(out["prompt"], out["ids"]) for out in generated] == [(t, gpt2.generate(t, 3).ids) for t in texts]
    rows = [line.split("\t") for line in cli("score", "-f", tmp_path / "lines").stdout.splitlines()]
    assert [row[-1] for row in rows] == [texts[0], "'=1+1", texts[2]]
    assert [float(row[0]) for row in rows] == pytest.approx([gpt2.score(t).total for t in texts], abs=1e-3)


@pytest.mark.parametrize("command", [["generate", "-n", 2], ["generate", "--lines", "-n", 2], ["predict"]])
def test_piped_stdin_is_the_default_prompt(cli, monkeypatch, command):
    reader, writer = os.pipe()
    os.write(writer, b"The cat\n")
    os.close(writer)
    with os.fdopen(reader) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        expected = cli(*command, "The cat")  # which leaves standard input unread
        assert (expected.returncode, expected.stdout) == (0, cli(*command).stdout)


def test_prompt_is_empty_without_piped_stdin(cli, monkeypatch):
    with Path(os.devnull).open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert json.loads(cli("generate", "-n", 1, "--json").stdout)["prompt"] == ""


def test_closed_pipe_on_windows_ends_quietly(cli, monkeypatch):
    class ClosedPipe(io.StringIO):
        def write(self, text):
            monkeypatch.setattr(sys, "platform", "win32")
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(sys, "stdout", ClosedPipe())
    result = cli("predict", "Hi")
    assert (result.returncode, result.stderr) == (0, "")


def test_score_prints_a_table_or_strict_json(cli):
    assert cli("score", "Hello World", "--ranks").stdout.split()[:6] == [
        "id",
        "token",
        "logprob",
        "rank",
        "15496",
        "'Hello'",
    ]
    assert json.loads(cli("score", "Hello World", "--no-bos", "--json").stdout)["logprobs"][0] is None


def test_perplexity_prints_its_settings(cli, tmp_path):
    (tmp_path / "text").write_text("one two three four five six")
    fields = json.loads(cli("perplexity", tmp_path / "text", "--window", 4, "--no-bos", "--json").stdout)
    assert fields.items() >= {"n_tokens": 5, "window": 4, "stride": 2, "bos": False}.items()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([], "COMMAND"),
        (["generate", "-n", "many"], "many"),
        (["generate", "--top-p", 2], "top_p"),
        (["generate", "a " * 1025], "1024"),
        (["generate", "a", "-f", "b"], "not both"),
        (["generate", "-f", "no such\nfile"], "no such file: "),
        (["generate", "--lines"], "-f FILE"),
        (["dump", "--ids", "1,x", "-o", "out.npz"], "--ids takes integers"),
        (["dump", "a", "--ids", "1", "-o", "out.npz"], "not both"),
        (["export", "--batch", "4", "-o", "out"], "such as 4x64"),
        (["score"], "give a text"),
        (["score", "-f", "."], "directory" if os.name == "posix" else "denied"),
        (["perplexity", sys.executable], "--encoding"),
        (["perplexity", "-", "--encoding", "hex"], "hex"),
        (["perplexity", __file__, "--encoding", "utf-16"], "not UTF-16"),
        (["perplexity", os.devnull], "empty"),
    ],
)
def test_error_is_one_line_with_status_2(cli, command, message):
    result = cli(*command)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(cli, capsys, command):
    with pytest.raises(SystemExit):
        cli(command, "--help")
    assert f"  npgpt2 {command}" in capsys.readouterr().out.partition("example")[2]


@pytest.mark.parametrize("command", [["generate", "-n", 1], ["generate", "-n", 1, "--json"], ["score"]])
def test_control_characters_are_escaped_on_a_terminal(cli, monkeypatch, command):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    result = cli(*command, "a\x1b[2J\x9b\x07\rb")
    assert result.returncode == 0
    assert result.stdout.replace("\n", "").isprintable()


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs the C locale")
def test_a_locale_that_is_not_utf8(shell):
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    expected = "日本 café\n".encode()
    assert shell("generate", "日本 café", "-n", 0, env=env).stdout == expected
    assert shell("generate", "-", "-n", 0, env=env, input=expected).stdout == expected


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="signals")
@pytest.mark.parametrize("interrupt", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_ctrl_c_and_a_closed_pipe_end_quietly(interrupt):
    command = [sys.executable, "-m", "npgpt2", "generate", "Hi", "-n", "900", "--ignore-eos", "--top-k", "99"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, **pipes, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        process.stdout.read(10)
        process.send_signal(signal.SIGINT) if interrupt else process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 130 if interrupt else 0)
