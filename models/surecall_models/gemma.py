"""Gemma 4."""

from surecall.dialects.call_formats import JsonCallFormat
from surecall.dialects.dialect import Dialect, build_default_transitions
from surecall.prompts.jinja_renderer import JinjaRendererConfig
from surecall.prompts.transforms import split_text_from_calls
from surecall.schema.emitter import JsonSyntax

GEMMA_SYNTAX = JsonSyntax(comma=",", colon=":", quote='<|"|>')


_GEMMA_4_PATCHES = (
    # Scans for a neighbouring message run to the end of the history, which makes rendering quadratic.
    *(
        (statement, statement + "{%- break -%}")
        for statement in (
            "{%- set ns_tool_scan.stopped = true -%}",
            "{%- set next_nt.found = true -%}",
            "{%- set prev_nt.found = true -%}",
        )
    ),
    # For the message that `split_text_from_calls` splits off, old templates drop reasoning and end the turn.
    ("ns_turn.last_user_idx and message.get('tool_calls')", "ns_turn.last_user_idx"),
    (
        "elif not (ns_tr_out.flag and not has_content) -%}",
        "elif not (ns_tr_out.flag and not has_content) and not message.is_followed_by_calls -%}",
    ),
)

GEMMA_4 = Dialect(
    "gemma-4",
    JinjaRendererConfig(("<|tool_call>",), (split_text_from_calls,), source_patches=_GEMMA_4_PATCHES),
    build_default_transitions("<|tool_call>", think=("<|channel>thought\n", "\n<channel|>")),
    JsonCallFormat("call:{name}{arguments}<tool_call|>", syntax=GEMMA_SYNTAX),
    stops=("<|tool_response>", "<turn|>"),
)
