"""Reading llm.c's files."""

import copy
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import npgpt2
from npgpt2.checkpoint.llmc import is_debug_state, read_debug_state
from npgpt2.loading import load_tokenizer
from tests.checkpoint import llmc_files
from tests.oracle import oracle_logits, random_ids, tiny_oracle, tiny_pair
from tests.tokenizer.samples import trained, write

IDS, TARGETS = random_ids(2, 7), random_ids(2, 7, seed=1)
TEXT = "Naïve  aaaaa, isn't it?<|endoftext|>日本"


@pytest.fixture(scope="module")
def standard_pair():
    """A tiny pair whose MLP has the one width that llm.c knows."""
    return tiny_pair(n_inner=None)


@pytest.fixture(scope="module")
def gpt2_vocab_checkpoint():
    """A checkpoint with GPT-2's vocabulary."""
    return llmc_files.encode_checkpoint(
        tiny_oracle(n_inner=None, vocab_size=50257, n_embd=5), padded_vocab_size=50304
    )


@pytest.fixture(scope="module")
def gpt2_table(gpt2):
    return llmc_files.encode_token_table([gpt2.tokenizer.token_bytes(id) for id in range(50257)], 50256)


def write_file(path, content):
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(("version", "rows"), [(1, 101), (3, 101), (3, 128), (3, 512), (5, 128)])
def test_each_checkpoint_version_loads(standard_pair, tmp_path, version, rows):
    oracle = copy.deepcopy(standard_pair[1])
    path = write_file(
        tmp_path / "any name", llmc_files.encode_checkpoint(oracle, version, rows, padding_value=float("nan"))
    )
    oracle.to(torch.bfloat16 if version == 5 else torch.float32).double()
    for name in (path, tmp_path):
        model = npgpt2.from_pretrained(name, dtype="float64")
        assert (model.layout, model.config.vocab_size, model.config.n_head) == ("llm.c", 101, 5)
        np.testing.assert_allclose(model(IDS), oracle_logits(oracle, IDS), rtol=0, atol=1e-10)
    pickled = pickle.dumps(model)
    assert len(pickled) < 5000
    np.testing.assert_array_equal(pickle.loads(pickled)(IDS), model(IDS))


def test_directory_loads_its_only_checkpoint(standard_pair, tmp_path, get_load_error):
    write_file(tmp_path / "gpt2_124M_bf16.bin", llmc_files.encode_checkpoint(standard_pair[1], 5))
    write_file(tmp_path / "gpt2_124M.bin", llmc_files.encode_checkpoint(standard_pair[1]))
    write_file(tmp_path / "a_debug_state.bin", llmc_files.encode_debug_state(standard_pair[1], IDS, TARGETS))
    write_file(tmp_path / "a_pickle.bin", pickle.dumps({}))
    embedding = npgpt2.from_pretrained(tmp_path).params["wte.weight"]
    np.testing.assert_array_equal(embedding, standard_pair[0].params["wte.weight"].astype("float32"))
    assert "never opens" in get_load_error(tmp_path / "a_pickle.bin")
    assert "debug state, not its checkpoint" in get_load_error(tmp_path / "a_debug_state.bin")
    write_file(tmp_path / "model_00000100.bin", llmc_files.encode_checkpoint(standard_pair[1]))
    assert "name one of gpt2_124M.bin, model_00000100.bin" in get_load_error(tmp_path)


def test_corrupt_checkpoint_raises(standard_pair, tmp_path, get_load_error):
    content, path = llmc_files.encode_checkpoint(standard_pair[1]), tmp_path / "model.bin"
    assert "truncated" in get_load_error(write_file(path, content[:-1]))
    assert "truncated" in get_load_error(write_file(path, content[:100]))
    assert "too long" in get_load_error(write_file(path, content + b"\0"))
    assert "version 2" in get_load_error(write_file(path, content[:4] + struct.pack("<i", 2) + content[8:]))
    assert "NaN" in get_load_error(write_file(path, content[:-4] + struct.pack("<f", float("nan"))))


NUMBERS = st.integers(-2, 200) | st.integers(-(2**31), 2**31 - 1) | st.sampled_from([2**31 - 1, 10_000])


@pytest.mark.parametrize("kind", ["checkpoint", "debug state"])
def test_fuzzed_header_allocates_at_most_file_size(standard_pair, tmp_path, kind):
    path, config = tmp_path / "file.bin", standard_pair[0].config
    if kind == "checkpoint":
        content, read = (
            llmc_files.encode_checkpoint(standard_pair[1]),
            lambda: npgpt2.from_pretrained(path).params,
        )
    else:
        content, read = (
            llmc_files.encode_debug_state(standard_pair[1], IDS, TARGETS),
            lambda: read_debug_state(path, config),
        )

    @given(
        st.dictionaries(st.integers(1, 7), NUMBERS, max_size=3), st.none() | st.integers(0, len(content) - 1)
    )
    def run(changes, length):
        changed = bytearray(content)
        for field, number in changes.items():
            struct.pack_into("<i", changed, 4 * field, number)
        path.write_bytes(changed[:length])
        try:
            arrays = read()
        except npgpt2.Error as error:
            assert str(path) in str(error) and "\n" not in str(error)
            assert "memory" not in str(error) and changed[:length] != content
        else:
            assert length is None and sum(x.nbytes for x in arrays.values()) < len(content)

    run()


def test_oversized_header_raises_before_allocating(tmp_path, get_load_error):
    path = write_file(
        tmp_path / "model.bin", llmc_files.encode_header(20240326, 3, 1024, 50257, 48, 25, 1600, 50304)
    )
    tracemalloc.start()
    message = get_load_error(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "calls for 6,230,746,624" in message and peak < 2_000_000


@pytest.mark.parametrize(("version", "rows"), [(1, 101), (2, 128)])
def test_each_debug_state_version_loads(standard_pair, tmp_path, version, rows):
    model, oracle = standard_pair
    path = write_file(
        tmp_path / "state_path", llmc_files.encode_debug_state(oracle, IDS, TARGETS, version, rows)
    )
    assert is_debug_state(path) and is_debug_state(str(path))
    gradients = model.gradients(IDS, TARGETS)
    expected = {"input_ids": IDS, "targets": TARGETS, "logits": model(IDS), "loss": gradients.loss}
    expected |= {f"grad.{name}": x for name, x in gradients.params.items()}
    arrays = read_debug_state(path, model.config)
    assert arrays.keys() == expected.keys()
    for name, x in arrays.items():
        assert x.shape == np.shape(expected[name])
        np.testing.assert_allclose(x, expected[name], rtol=1e-6, atol=1e-12)
    with pytest.raises(npgpt2.Error, match="is the model"):
        read_debug_state(path, tiny_pair(n_inner=None, n_layer=2)[0].config)


def test_is_debug_state_rejects_other_paths(standard_pair, tmp_path):
    others = [
        write_file(tmp_path / "model", llmc_files.encode_checkpoint(standard_pair[1])),
        write_file(tmp_path / "empty", b""),
    ]
    assert not any(map(is_debug_state, [*others, tmp_path, tmp_path / "absent", "x" * 5000]))


def test_gpt2_table_gives_tokenizer_without_download(
    gpt2, gpt2_vocab_checkpoint, gpt2_table, tmp_path, monkeypatch
):
    monkeypatch.setattr("npgpt2.checkpoint.source.read_repository", None)
    path, table = (
        write_file(tmp_path / "model.bin", gpt2_vocab_checkpoint),
        write_file(tmp_path / "gpt2_tokenizer.bin", gpt2_table),
    )
    write(tmp_path, {"tokenizer.json": trained("byte-level")})  # another model's
    model = npgpt2.from_pretrained(path)
    assert model.tokenizer.merges == gpt2.tokenizer.merges and model.config.eos_token_id == 50256
    assert model.ids(TEXT) == load_tokenizer(table).encode(TEXT) == gpt2.ids(TEXT)


def test_gpt2_vocab_size_implies_its_tokenizer(gpt2, standard_pair, gpt2_vocab_checkpoint, tmp_path):
    path = write_file(tmp_path / "model.bin", gpt2_vocab_checkpoint)
    assert npgpt2.from_pretrained(path).ids(TEXT) == load_tokenizer(path).encode(TEXT) == gpt2.ids(TEXT)
    assert (
        npgpt2.from_pretrained(write_file(path, llmc_files.encode_checkpoint(standard_pair[1]))).tokenizer
        is None
    )


def test_unknown_table_gives_no_tokenizer(gpt2, gpt2_vocab_checkpoint, gpt2_table, tmp_path):
    write_file(tmp_path / "model.bin", gpt2_vocab_checkpoint)
    write_file(tmp_path / "gpt2_tokenizer.bin", gpt2_table.replace(b"\x04 the", b"\x04 der"))
    with pytest.raises(npgpt2.Error, match=r"not GPT-2's table.*tokenizer="):
        npgpt2.from_pretrained(tmp_path)("text")
    assert npgpt2.from_pretrained(tmp_path, tokenizer=gpt2.tokenizer).ids("a") == [64]


def test_token_table_supplies_bos_and_eos(gpt2_vocab_checkpoint, gpt2_table, tmp_path):
    write_file(tmp_path / "model.bin", gpt2_vocab_checkpoint)
    write_file(tmp_path / "gpt2_tokenizer.bin", gpt2_table[:12] + struct.pack("<i", 198) + gpt2_table[16:])
    config = npgpt2.from_pretrained(tmp_path).config
    assert (config.bos_token_id, config.eos_token_id) == (198, 198)
