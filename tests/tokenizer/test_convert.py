"""The converted tokenizer against tiktoken, which reads Kimi's files directly."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.checkpoints import SHARED_DATA_DIRECTORY, create_kimi_checkpoint, download_smollm2, needs_shared
from surecall.config.checkpoint import Checkpoint
from surecall.core.errors import SetupError
from surecall.tokenizer.convert import get_converted_tokenizer
from surecall.tokenizer.loader import load_tokenizer

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("source", ["small", pytest.param("kimi_k3", marks=needs_shared)])
def test_converted_ids_and_special_tokens_match_tiktoken(k3, source):
    checkpoint = (
        k3 if source == "small" else Checkpoint.open(str(SHARED_DATA_DIRECTORY / "tokenizers" / source))
    )
    tokenizer = load_tokenizer(checkpoint)
    converted = transformers.AutoTokenizer.from_pretrained(get_converted_tokenizer(checkpoint))
    assert converted.eos_token_id == tokenizer.eos_token_id == tokenizer.special_tokens["<|end_of_msg|>"]
    assert converted.get_added_vocab() == tokenizer.special_tokens

    @settings(derandomize=True, deadline=None, max_examples=200)
    @given(st.text(st.characters(codec="utf-8", max_codepoint=0x2FF) | st.sampled_from("天气 \n'😀")))
    @example('call tool="getHTTPStatus" index="1234"\r\n\n  I\'LL 北京的天气')
    def check_same_ids(text):
        assert converted.encode(text, add_special_tokens=False) == tokenizer.encode(text)

    check_same_ids()


def test_cache_directory_depends_on_file_contents(k3, tmp_path):
    assert get_converted_tokenizer(create_kimi_checkpoint(tmp_path)) == get_converted_tokenizer(k3)
    assert get_converted_tokenizer(create_kimi_checkpoint(tmp_path, stop="[EOS]")) != get_converted_tokenizer(
        k3
    )


def test_a_tokenizer_json_needs_no_conversion():
    assert get_converted_tokenizer(download_smollm2()) is None


def test_an_unwritable_cache_error_names_the_variable(k3, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "file"))
    with pytest.raises(SetupError, match="VLLM_CACHE_ROOT"):
        get_converted_tokenizer(k3)
