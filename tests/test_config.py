import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import npgpt2
from npgpt2 import Config, InputError
from npgpt2.checkpoint.config import KEYS, UNSUPPORTED, read_config


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("n_layer", value) for value in (0, -1, 2.0, "12", True, None, 10**9)),
        ("n_head", 7),
        ("n_inner", 0),
        ("activation_function", "mish"),
        ("layer_norm_epsilon", float("nan")),
        ("layer_norm_epsilon", -1e-5),
        ("attn_pdrop", 1.5),
        ("qkv_bias", "false"),
        ("bos_token_id", [1]),
        ("eos_token_id", [1, "2"]),
    ],
)
def test_an_invalid_field_is_rejected_by_name(name, value):
    with pytest.raises(InputError, match=name):
        Config(**{name: value})


def test_fields_become_plain_values():
    config = Config(n_layer=np.int64(2), layer_norm_epsilon=np.float64(1e-6), eos_token_id=[1, 2, 60000])
    assert (type(config.n_layer), type(config.layer_norm_epsilon)) == (int, float)
    assert hash(config) == hash(Config(n_layer=2, layer_norm_epsilon=1e-6, eos_token_id=(1, 2)))


def test_a_small_vocabulary_has_no_bos_or_eos_token_by_default():
    assert Config(vocab_size=65).bos_token_id is Config(vocab_size=65).eos_token_id is None


@pytest.mark.parametrize(
    "keys",
    [
        {"n_vocab": 9, "n_ctx": 8, "n_embd": 6, "n_head": 3, "n_layer": 2},
        {"hidden_size": 6, "num_attention_heads": 3, "num_hidden_layers": 2, "max_position_embeddings": 8},
        {"emb_dim": 6.0, "n_heads": 3, "n_layers": 2, "context_length": 8},
        {"n_embd": 6, "n_head": 3, "n_layer": 2, "block_size": 8, "activation_function": "gelu"},
    ],
)
def test_each_family_of_keys(keys):
    config = read_config(keys).to_config()
    assert (config.n_positions, config.n_embd, config.n_head, config.n_layer) == (8, 6, 3, 2)


def test_one_dropout_rate_sets_all_three():
    assert read_config({"drop_rate": 0.3}).to_config() == Config(
        embd_pdrop=0.3, attn_pdrop=0.3, resid_pdrop=0.3
    )


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"n_embed": 64}, "'n_embed' is unknown; the nearest is 'n_embd'"),
        ({"n_head": 4, "n_heads": 6}, "n_head and n_heads mean the same"),
        ({"block_size": 8}, "the kind of GELU is not stated"),
        (7, "not 7"),
    ],
)
def test_ambiguous_keys_are_rejected(keys, cause):
    with pytest.raises(InputError, match=cause):
        npgpt2.from_config(keys)


def test_files_as_people_save_them(tmp_path):
    path = tmp_path / "mine.json"
    path.write_text('\n{\n"n_layer": 2\n}\n', "utf-8-sig", newline="\r\n")
    assert read_config(path).to_config() == Config(n_layer=2)
    for content, cause in [
        ('{"n_layer": 2}'.encode("utf-16"), "not UTF-8"),
        (b'{"n_layer": 2,}', "not valid JSON.*line 1"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", "expected a JSON object"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=rf"mine\.json: .*{cause}"):
            read_config(path)


SCALARS = st.none() | st.booleans() | st.integers() | st.integers(1, 12) | st.floats() | st.text(max_size=5)
VALUES = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=2), SCALARS, max_size=1)
NAMES = st.sampled_from(sorted({"n_ctx", *UNSUPPORTED, *(name for names in KEYS.values() for name in names)}))


@pytest.mark.slow
@given(st.dictionaries(NAMES | st.text(max_size=5), VALUES, max_size=3).map(json.dumps) | st.text())
def test_any_config_file_is_read_or_rejected_in_one_line(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(text, "utf-8")
    try:
        config = read_config(path).to_config()
    except InputError as error:
        assert str(error).startswith(str(path))
        assert "\n" not in str(error)
    else:
        assert read_config(json.loads(json.dumps(vars(config)))).to_config() == config
