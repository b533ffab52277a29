"""The scripts of the simulated comparison equal the output of each family's model."""

from importlib.util import find_spec

import pytest

from support.families import FAMILIES
from surecall.bench.datasets import read_examples
from surecall.bench.simulator import checkpoints
from surecall.bench.simulator.control import SimulatedGpu
from surecall.bench.suites.vllm_comparison import ServerPair
from surecall_models.registry import load_chat_format

EXAMPLES = read_examples(None)[-3:]
CALLS = [(example.name, example.arguments) for example in EXAMPLES]


def render_output(chat_format, reasoning):
    script = checkpoints.render_script(chat_format, reasoning, EXAMPLES)
    return chat_format.tokenizer.decode_text([*script, chat_format.tokenizer.eos_token_id])


@pytest.mark.parametrize(("reasoning", "section"), [("Hm.", "think"), ("", "response")])
def test_k3_script_equals_the_reference_output(k3_format, reasoning, section):
    expected = FAMILIES["kimi-k3"].render_output(reasoning, "", CALLS)
    assert f"<|open|>{section}<|sep|>{render_output(k3_format, reasoning)}" == expected


@pytest.mark.skipif(not find_spec("transformers"), reason="converting a tokenizer needs transformers")
def test_jinja_script_equals_the_reference_output(k3_checkpoint, tmp_path):
    chat_format = load_chat_format(checkpoints.create_jinja_checkpoint(tmp_path, k3_checkpoint, None))
    assert render_output(chat_format, "Hm.") == FAMILIES["hermes"].render_output("Hm.", "", CALLS)


def test_script_is_registered_once_on_both_gpus_with_the_requested_reasoning(
    k3_checkpoint, k3_format, tmp_path
):
    gpus = [SimulatedGpu(tmp_path / name, k3_checkpoint) for name in "ab"]
    servers = ServerPair(k3_format, gpus, [])
    tags = [servers.register_script(reasoning_tokens, EXAMPLES) for reasoning_tokens in (15, 240, 15)]
    assert tags == ["script#0", "script#1", "script#0"]
    assert gpus[0].scripts == gpus[1].scripts
    close_token = k3_format.tokenizer.markers["<|close|>"]
    assert [script.index(close_token) for script in gpus[0].scripts] == [15, 240]
