import asyncio
import json
import random
import subprocess
import sys

import pytest
import transformers

from surecall.config.checkpoint import Checkpoint
from surecall.core.errors import SetupError
from surecall.engines.local import model_loader
from surecall.engines.local.memory import read_cgroup_free_bytes

MIXED_ATTENTION = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen2": {"shard": "1MB", "vocab_size": 49200, "use_sliding_window": True, **MIXED_ATTENTION},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 6},
    "mixtral": EXPERTS,
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 2, **MIXED_ATTENTION},
    "gemma3_text": {"vocab_size": 49100, **MIXED_ATTENTION},
    "gemma4_text": {"vocab_size_per_layer_input": 49152, "hidden_size_per_layer_input": 4, **MIXED_ATTENTION},
    "gpt_oss": EXPERTS | MIXED_ATTENTION,
    "phi3": {},
    "granite": {"attention_multiplier": 0.7, "logits_scaling": 4.0},
}


@pytest.mark.anyio
@pytest.mark.parametrize("family", FAMILIES)
async def test_family_output_matches_transformers(start_engine, save_tiny_model, family):
    harness = start_engine(*save_tiny_model(family, **FAMILIES[family]))
    prompts = [random.Random(length).choices(range(995, 1020), k=length) for length in (3, 150)]
    assert await asyncio.gather(*map(harness.generate_tokens, prompts)) == list(
        map(harness.generate_reference, prompts)
    )


def edit_config(checkpoint, **changes):
    path = checkpoint.directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return Checkpoint.open(checkpoint.source)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": None}, "no config.json with a model_type"),
        ({"model_type": "t5"}, "does not build as a causal language model"),
        ({"model_type": "mamba"}, "cannot run.*--worker"),
        ({"hidden_size": "wide"}, "does not build"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "linear_attention layers"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"num_hidden_layers": 3}, "layers.2.* is absent"),
        ({"intermediate_size": 48}, "has another shape"),
        ({"intermediate_size": 10**11}, r"needs [\d.,]+ GB of \w+ memory.*smaller model"),
    ],
)
def test_invalid_config_raises_setup_error(start_engine, save_tiny_model, changes, message):
    with pytest.raises(SetupError, match=message):
        start_engine(edit_config(save_tiny_model()[0], **changes))


def test_model_that_mixes_tokens_outside_attention_is_rejected(start_engine, save_tiny_model, monkeypatch):
    monkeypatch.setattr(
        transformers.models.llama.modeling_llama.LlamaMLP, "forward", lambda _, x: x.cumsum(1)
    )
    with pytest.raises(SetupError, match="start-up check"):
        start_engine(*save_tiny_model())


def test_checkpoint_code_is_never_run(start_engine, save_tiny_model, tmp_path):
    checkpoint, _ = save_tiny_model()
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    assert start_engine(edit_config(checkpoint, auto_map=classes)).engine.is_ready
    with pytest.raises(SetupError, match="code is never run"):
        start_engine(edit_config(checkpoint, model_type="own"))
    assert not (tmp_path / "ran").exists()


def test_missing_or_corrupt_weights_raise_setup_error(start_engine, save_tiny_model, tmp_path):
    checkpoint, _ = save_tiny_model()
    weights = tmp_path / model_loader.WEIGHTS_FILE
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(SetupError, match="damaged"):
        start_engine(checkpoint)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(SetupError, match=r"no model\.safetensors"):
        start_engine(checkpoint)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/app\n",
            "sys/fs/cgroup/pod/app/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "1000\n",
            "sys/fs/cgroup/pod/memory.current": "700\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/docker/outside\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
            "sys/fs/cgroup/memory/memory.stat": "total_active_file 50\ntotal_inactive_file 150\n",
        },
    ],
)
def test_cgroup_free_bytes_include_the_page_cache(tmp_path, files):
    assert list(read_cgroup_free_bytes(tmp_path)) == []
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert list(read_cgroup_free_bytes(tmp_path)) == [500]


def test_import_without_torch_names_the_extra():
    program = """
import sys
from surecall.core.errors import SetupError
sys.modules["torch"] = None
try:
    import surecall.engines.local
except SetupError as error:
    print(error)
"""
    assert "[local]" in subprocess.check_output([sys.executable, "-c", program], text=True)
