import subprocess
import sys

import pytest
from hypothesis import settings

import npgpt2
from npgpt2.cli import main
from tests.oracle import tiny_pair

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def gpt2():
    return npgpt2.from_pretrained("openai-community/gpt2")


@pytest.fixture(scope="session")
def pair():
    return tiny_pair()


@pytest.fixture(scope="session")
def tiny(pair):
    """A small random float64 model that takes ids."""
    return pair[0]


@pytest.fixture(scope="session")
def oracle(pair):
    """`tiny` in transformers."""
    return pair[1]


@pytest.fixture
def cli(capsys):
    """Run a command in this process; the result has returncode, stdout and stderr."""

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run


@pytest.fixture
def shell():
    """Run a command in its own process; output is bytes."""

    def run(*arguments, **settings):
        command = [sys.executable, "-m", "npgpt2", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, check=False, **settings)

    return run
