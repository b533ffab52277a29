"""GLM 4.5 and later."""

from dataclasses import replace

from surecall.dialects.call_formats import TagCallFormat
from surecall.dialects.dialect import Dialect, build_default_transitions
from surecall.prompts.jinja_renderer import JinjaRendererConfig

GLM = Dialect(
    "glm",
    JinjaRendererConfig(("<arg_key>",), efforts=("low", "high", "max")),
    build_default_transitions("<tool_call>"),
    TagCallFormat(
        call="{name}{arguments}</tool_call>",
        argument="<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
    ),
    stops=("<|observation|>", "<|user|>", "<|endoftext|>"),
)

GLM_4_5 = replace(
    GLM,
    name="glm-4.5",
    transitions=build_default_transitions("\n<tool_call>", think=("\n<think>", "</think>\n")),
    call_format=TagCallFormat(
        call="{name}\n{arguments}</tool_call>",
        argument="<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
    ),
)
