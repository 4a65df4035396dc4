"""`npgpt2 check --command`: running a program, and reading what it prints."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import npgpt2
from npgpt2.cli.dispatch import run_command
from npgpt2.crosscheck.probes.output import PortCommand, read_logits
from tests.crosscheck.marks import requires_c_compiler

ROOT = Path(__file__).parents[2]


def make_python_command(code):
    return f"{shlex.join([sys.executable, '-S', '-c', code])} {{checkpoint}} {{ids}}"


@requires_c_compiler
@pytest.mark.parametrize(("flags", "mistakes"), [([], []), (["-DEPSILON=0"], ["epsilon"])])
def test_c_port(tmp_path, capsys, flags, mistakes):
    program = tmp_path / "my port"
    subprocess.run(["cc", "-O1", *flags, "-o", program, ROOT / "tools/port.c", "-lm"], check=True)
    status = run_command(["check", "--command", f"'{program}' {{checkpoint}} {{ids}}", "--json"])
    assert (status, json.loads(capsys.readouterr().out)["mistakes"]) == (len(mistakes), mistakes)


def test_arguments_are_substituted_without_a_shell():
    code = "import sys; print(float(sys.argv[1:] == ['--model=a b;$X/file', '7', '8']))"
    command = make_python_command(code).replace("{checkpoint}", "--model={checkpoint}/file")
    assert PortCommand(command, 60)(Path("a b;$X"), [7, 8]).strip() == "1.0"


@pytest.mark.parametrize(
    "text",
    [
        "[GPT-2]\nlayers: 3\r\n[[1.5, -2e-1,\n3] ,\n[4,\n5, 6]]",
        "1.5\n-.2\n3\n4\n5\n6\n",
        "1.5 -0.2 3 " + "0\t" * 61 + "\n4 5 6 " + "0\t" * 61,
        "[7, 8]\nrow 0: 1.5 -0.2 3\nlogits[1] = {4; 5; 6}\n0.25\ntime: 0.5",
        "Float32[1.5, -0.2, 3.0]\nx = tensor([4., 5., 6.])",
        b"(1.5 -2.0E-1 3 4 5 6)",
    ],
    ids=["wrapped", "column", "padded", "labels", "type names", "bytes"],
)
def test_printed_logits_are_read(text):
    assert read_logits(text, 2, 3).tolist() == [[[1.5, -0.2, 3], [4, 5, 6]]]


@pytest.mark.parametrize(
    ("command", "flags", "words"),
    [
        (make_python_command("import sys; sys.exit('no h.11')"), [], ["status 1", "no h.11", "hard-coded"]),
        (make_python_command("import time; time.sleep(60)"), ["--timeout", "0.2"], ["timed out after 0.2 s"]),
        (make_python_command("print('Hello \\x1b[2J')"), [], ["has 0 numbers", r"Hello \x1b[2J"]),
        (make_python_command("print(1, 2, 3)"), [], ["has 3 numbers", "vocab_size=263"]),
        (make_python_command("import os; os.write(2, b'no wpe')"), [], ["has 0 numbers", "no wpe"]),
        (make_python_command("raise SystemExit(1)"), ["--format", "llm.c"], ["v1/gpt2_124M.bin"]),
        ("./absent {checkpoint} {ids}", [], ["cannot run ./absent"]),
        ("./port {checkpoint}", [], ["{ids}"]),
        ("'./port {checkpoint} {ids}", [], ["No closing quotation"]),
        ("./port {checkpoint} {ids}", ["--timeout", "0"], ["--timeout must be"]),
        ("./port {checkpoint} {ids}", ["-m", "gpt2"], ["--config"]),
        ("./port {checkpoint} {ids}", ["dump"], ["not allowed with"]),
    ],
    ids=range(12),
)
def test_failure_is_one_line_with_the_cause(capsys, command, flags, words):
    assert run_command(["check", "--command", command, *flags]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert all(word in line for word in words), line


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_crash_names_the_signal():
    command = PortCommand(make_python_command("import os; os.kill(os.getpid(), 9)"), 60)
    with pytest.raises(npgpt2.InputError, match="killed by signal 9"):
        npgpt2.check_function(command)
