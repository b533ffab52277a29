"""Checkpoints without weights, and the scripts that a simulated model generates for them."""

import base64
import json
import shutil
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

import msgspec

from surecall.bench.workloads import Example
from surecall.config.checkpoint import METADATA_FILE_PATTERNS, Checkpoint
from surecall.core.errors import SetupError
from surecall.core.request import (
    AssistantMessage,
    HistoryToolCall,
    InferenceRequest,
    Json,
    ReasoningParams,
    ToolMessage,
    UserMessage,
)
from surecall.dialects.detection import ChatFormat
from surecall.tokenizer.convert import get_converted_tokenizer
from surecall.tokenizer.kimi import KimiTokenizer
from surecall.tokenizer.loader import load_tokenizer

STUB_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUILT_IN_TEMPLATE = Path(__file__).parents[1] / "data" / "hermes.jinja"
MAX_MODEL_LEN = 2 << 20
# In both lists the first marker is the stop token.
K3_MARKERS = ("<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>")
QWEN_MARKERS = ("<|im_end|>", "<|im_start|>")
QWEN_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


@cache
def _build_stub_ranks() -> bytes:
    """A `tiktoken.model` with the 256 bytes and the ordinary tokens of `STUB_TOKENIZER`."""
    tokenizer = load_tokenizer(Checkpoint.open(STUB_TOKENIZER))
    special_ids = set(tokenizer.special_tokens.values())
    ordinary = [piece for token, piece in enumerate(tokenizer.token_bytes) if token not in special_ids]
    pieces = dict.fromkeys([*(byte.to_bytes() for byte in range(256)), *ordinary])
    return b"".join(b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))


def create_tiktoken_checkpoint(
    directory: Path,
    markers: Sequence[str],
    *,
    stop_marker: str,
    max_model_len: int,
    ranks: bytes | None = None,
    tokenizer_config: Json = None,
) -> Checkpoint:
    """Moonshot's layout: `ranks` as tiktoken.model, `markers` as the next ids, and no tokenizer.json."""
    ranks = ranks or _build_stub_ranks()
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "tiktoken.model").write_bytes(ranks)
    rank_count = len(ranks.splitlines())
    added_tokens = {
        token: {"content": name, "special": True} for token, name in enumerate(markers, rank_count)
    }
    config = {"added_tokens_decoder": added_tokens} | (tokenizer_config or {})
    (directory / "tokenizer_config.json").write_bytes(msgspec.json.encode(config))
    stop_token = rank_count + markers.index(stop_marker)
    write_stub_config(directory, rank_count + KimiTokenizer.RESERVED, stop_token, max_model_len)
    return Checkpoint.open(str(directory))


def create_k3_checkpoint(
    directory: Path, tokenizer: str | None, max_model_len: int = MAX_MODEL_LEN
) -> Checkpoint:
    """With Kimi K3's own files if `tokenizer` names them, else with its markers on the stub vocabulary."""
    if not tokenizer:
        return create_tiktoken_checkpoint(
            directory, K3_MARKERS, stop_marker=K3_MARKERS[0], max_model_len=max_model_len
        )
    source = Checkpoint.open(tokenizer)
    if not (source.directory / "tiktoken.model").exists():
        raise SetupError(f"{tokenizer} has no tiktoken.model. Give the directory of Kimi K3's tokenizer.")
    return create_stub_checkpoint(source, directory, max_model_len)


def describe_vocabulary(tokenizer: str | None) -> str:
    """For the notes of a report. `tokenizer` is as in `create_k3_checkpoint`."""
    return "Kimi's own" if tokenizer else f"a stub ({STUB_TOKENIZER}'s)"


def convert_checkpoint(source: Checkpoint, directory: Path) -> Checkpoint:
    """`source` with a tokenizer.json, because stock vLLM needs Moonshot's code to read tiktoken files."""
    tokenizer_directory = get_converted_tokenizer(source)
    assert tokenizer_directory
    shutil.copytree(tokenizer_directory, directory)
    for name in ("config.json", "generation_config.json"):
        shutil.copyfile(source.directory / name, directory / name)
    return Checkpoint.open(str(directory))


def create_jinja_checkpoint(directory: Path, k3: Checkpoint, template: Path | None) -> Checkpoint:
    """Qwen's markers and a template in its format, on the ordinary tokens of `k3`."""
    source = create_tiktoken_checkpoint(
        directory / "tiktoken",
        (*QWEN_MARKERS, *QWEN_TAGS),
        stop_marker=QWEN_MARKERS[0],
        max_model_len=k3.config["max_position_embeddings"],
        ranks=(k3.directory / "tiktoken.model").read_bytes(),
    )
    checkpoint = convert_checkpoint(source, directory / "model")
    tokenizer: Json = checkpoint.read_json("tokenizer.json")
    for token in tokenizer["added_tokens"]:
        token["special"] = token["content"] not in QWEN_TAGS
    (checkpoint.directory / "tokenizer.json").write_bytes(msgspec.json.encode(tokenizer))
    shutil.copyfile(template or BUILT_IN_TEMPLATE, checkpoint.directory / "chat_template.jinja")
    return checkpoint


def render_script(chat_format: ChatFormat, reasoning: str, examples: Sequence[Example]) -> list[int]:
    """The tokens of a turn that calls `examples`, without the stop token. Empty `reasoning` disables it."""
    calls = tuple(
        HistoryToolCall(f"call{index}", example.name, json.dumps(example.arguments, ensure_ascii=False))
        for index, example in enumerate(examples)
    )
    question = UserMessage(("Go on.",))
    results = [ToolMessage(call.id, ("Done.",)) for call in calls]
    response = AssistantMessage((), reasoning, calls)
    params, render_prompt = ReasoningParams(enabled=bool(reasoning)), chat_format.renderer.render_prompt
    prompt = render_prompt(InferenceRequest((question,), reasoning=params))
    next_prompt = render_prompt(InferenceRequest((question, response, *results), reasoning=params))
    return list(takewhile(lambda token: token not in chat_format.stop_tokens, next_prompt[len(prompt) :]))


def write_stub_config(
    directory: Path, vocab_size: int, stop_tokens: int | list[int], max_model_len: int
) -> None:
    """The smallest Llama that vLLM accepts. The real architecture would require its kernels."""
    stop_config = {"eos_token_id": stop_tokens}
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes = {"vocab_size": vocab_size, "max_position_embeddings": max_model_len}
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **shape, **sizes, **stop_config}
    (directory / "config.json").write_bytes(msgspec.json.encode(config))
    (directory / "generation_config.json").write_bytes(msgspec.json.encode(stop_config))


def create_stub_checkpoint(source: Checkpoint, directory: Path, max_model_len: int = 262144) -> Checkpoint:
    for pattern in METADATA_FILE_PATTERNS:
        for path in source.directory.glob(pattern):
            copy = directory / path.relative_to(source.directory)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    tokenizer = load_tokenizer(source)
    stop_tokens = source.stop_tokens or [tokenizer.eos_token_id]
    write_stub_config(directory, tokenizer.ll_tokenizer.vocab_size, stop_tokens, max_model_len)
    return Checkpoint.open(str(directory))
