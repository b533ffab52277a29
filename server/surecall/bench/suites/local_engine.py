"""Time the two-round weather loop through `surecall serve`, beside transformers.generate and Outlines.

All three get the same weights, precision and prompt tokens, and decode greedily. Needs Linux and the
`bench` extra.
"""

import json
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import outlines
import psutil
import torch
import transformers
import typer
from openai import OpenAI

from surecall.bench.simulator.servers import start_frontend
from surecall.config.catalog import ModelProfile
from surecall.config.checkpoint import Checkpoint
from surecall.core.request import (
    AssistantMessage,
    HistoryToolCall,
    InferenceRequest,
    SamplingParams,
    Tool,
    ToolMessage,
    UserMessage,
)
from surecall.turn.preprocessor import PreparedRequest, RequestPreprocessor, prepare_request
from surecall_models.registry import load_chat_format

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CITIES = ["Paris", "Buenos Aires", "Oslo", "Tokyo", "Nairobi", "Lima", "Toronto", "Madrid"]
TOPICS = ["a lighthouse", "a fox", "a train", "a baker", "a comet", "a violin", "a glacier", "a market"]
WEATHER_TOOL = {
    "name": "get_weather",
    "description": "Get the current weather for a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
TOOL_RESULT = json.dumps({"temperature_c": 18, "sky": "sunny"})
MAX_TOKENS = 64
MAX_LOOP_COUNT = 3
LOOP_TIMEOUT_SECONDS = 60
"""No further city is started after this long."""


@contextmanager
def start_server(model: str) -> Iterator[tuple[OpenAI, int]]:
    """Yields a client, and the process id of the frontend."""
    with tempfile.TemporaryDirectory() as directory, start_frontend(model, Path(directory)) as process:
        [frontend] = psutil.Process(process.watchdog.pid).children()
        yield OpenAI(base_url=f"{process.url}/v1", api_key="unused", max_retries=0), frontend.pid


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def send_request(client: OpenAI, messages: list[Any], salt: str, **options: Any) -> Any:
    options |= {"temperature": 0, "max_tokens": MAX_TOKENS, "extra_body": {"cache_salt": salt}}
    return client.chat.completions.create(model="bench", messages=messages, **options)


def build_question(city: str) -> str:
    return f"What is the weather in {city}?"


def run_weather_loop(client: OpenAI, city: str, salt: str) -> list[Any]:
    """Returns both responses. A new `salt` prevents prefix cache hits."""
    tools = [{"type": "function", "function": WEATHER_TOOL}]
    messages: list[Any] = [{"role": "user", "content": build_question(city)}]
    first = send_request(client, messages, salt, tools=tools)
    message = first.choices[0].message
    if not message.tool_calls:
        sys.exit(f"The model did not call the tool for {city}: {message.content!r}")
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": TOOL_RESULT}]
    return [first, send_request(client, messages, salt, tools=tools)]


def generate_story(client: OpenAI, topic: str, salt: str) -> list[Any]:
    return [send_request(client, [{"role": "user", "content": f"Write a story about {topic}."}], salt)]


class Baselines:
    """Their prompts are rendered and Outlines' grammar is compiled before the clock starts."""

    def __init__(self, model: str) -> None:
        checkpoint = Checkpoint.open(model)
        self.preprocessor = RequestPreprocessor(load_chat_format(checkpoint), ModelProfile())
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.hf_model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="auto").to(device)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.tokenizer.chat_template = None  # Outlines would apply it to the finished prompt.
        self.outlines = outlines.from_transformers(self.hf_model, self.tokenizer)  # type: ignore[arg-type]
        # The first call reads the weights in, and has torch compile Outlines' masking.
        self.outlines("Warm up", outlines.types.CFG("start: /[a-z]{40}/"), max_new_tokens=3)

    def prepare_requests(self, city: str, responses: list[Any]) -> list[PreparedRequest]:
        """The prompts and grammars that the server used for `responses`."""
        call = responses[0].choices[0].message.tool_calls[0]
        history_call = HistoryToolCall(call.id, call.function.name, call.function.arguments)
        history = (
            UserMessage((build_question(city),)),
            AssistantMessage(calls=(history_call,)),
            ToolMessage(call.id, (TOOL_RESULT,)),
        )
        requests = (
            InferenceRequest(messages, (Tool.from_function(WEATHER_TOOL),))
            for messages in (history[:1], history)
        )
        prepared_requests = [
            prepare_request(self.preprocessor, request, SamplingParams(), 10**6) for request in requests
        ]
        if [len(prepared.prompt) for prepared in prepared_requests] != [
            response.usage.prompt_tokens for response in responses
        ]:
            sys.exit("The baselines' prompts are not the server's.")
        return prepared_requests

    def time_generate(self, prepared: PreparedRequest) -> tuple[float, str]:
        prompt = torch.tensor([prepared.prompt], device=self.hf_model.device)
        options = {
            "attention_mask": torch.ones_like(prompt),
            "max_new_tokens": MAX_TOKENS,
            "do_sample": False,
        }
        seconds, output = time_call(lambda: self.hf_model.generate(prompt, **options))
        return seconds, str(
            self.tokenizer.decode(output[0, len(prepared.prompt) :], skip_special_tokens=True)
        )

    def time_outlines(self, prepared: PreparedRequest) -> tuple[float, str]:
        generator = outlines.Generator(self.outlines, outlines.types.CFG(prepared.grammar))
        prompt = self.tokenizer.decode(prepared.prompt)
        return time_call(lambda: generator(prompt, max_new_tokens=MAX_TOKENS, do_sample=False))


def compare_loops(client: OpenAI, model: str) -> None:
    baselines = Baselines(model)
    totals = {"Surecall": 0.0, "transformers.generate": 0.0, "Outlines": 0.0}
    start = time.perf_counter()

    def record_time(name: str, seconds: float, texts: Any) -> None:
        totals[name] += seconds
        print(f"  {name:22}{seconds:6.2f} s  {texts}", flush=True)

    for city in CITIES[:MAX_LOOP_COUNT]:
        print(build_question(city))
        seconds, responses = time_call(run_weather_loop, client, city, uuid.uuid4().hex)
        messages = [response.choices[0].message for response in responses]
        record_time(
            "Surecall",
            seconds,
            [
                message.tool_calls[0].function.arguments if message.tool_calls else message.content
                for message in messages
            ],
        )
        for name, time_baseline in (
            ("transformers.generate", baselines.time_generate),
            ("Outlines", baselines.time_outlines),
        ):
            times, texts = zip(*map(time_baseline, baselines.prepare_requests(city, responses)), strict=True)
            record_time(name, sum(times), list(texts))
        if time.perf_counter() - start > LOOP_TIMEOUT_SECONDS:
            break
    for name in ("transformers.generate", "Outlines"):
        print(f"Loop from a cold prefix cache: {totals[name] / totals['Surecall']:.2f}x as fast as {name}")


def compare_concurrency(client: OpenAI, name: str, task: Any, subjects: list[str]) -> None:
    """The first subject caches the shared prefix, the second runs alone, and the rest together."""

    def measure_throughput(subjects: list[str]) -> float:
        with ThreadPoolExecutor(len(subjects)) as pool:
            seconds, results = time_call(
                lambda: list(pool.map(lambda subject: task(client, subject, name), subjects))
            )
        return (
            sum(response.usage.completion_tokens for responses in results for response in responses) / seconds
        )

    _, single_rate, concurrent_rate = map(measure_throughput, (subjects[:1], subjects[1:2], subjects[2:]))
    print(
        f"{name}: {single_rate:.1f} tokens/s alone, "
        f"{concurrent_rate:.1f} at concurrency 8: {concurrent_rate / single_rate:.2f}x"
    )


def run_benchmark(
    model: Annotated[str, typer.Argument(help="A hub id or a directory.")] = DEFAULT_MODEL,
) -> None:
    """Time a tool loop beside transformers and Outlines, then measure concurrency and peak memory."""
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    with start_server(model) as (client, pid):
        run_weather_loop(client, "Rome", "warm-up")
        compare_loops(client, model)
        compare_concurrency(client, "Stories", generate_story, ["a river", "a clock", *TOPICS])
        compare_concurrency(client, "Weather loops", run_weather_loop, ["Berlin", "Vienna", *CITIES])
        [peak_kib] = re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    peak_gb = int(peak_kib) * 1024 / 1e9
    weight_files = Checkpoint.open(model).directory.glob("*.safetensors")
    weight_gb = sum(file.stat().st_size for file in weight_files) / 1e9
    print(f"Peak memory: {peak_gb:.2f} GB, the weights ({weight_gb:.2f} GB) + {peak_gb - weight_gb:.2f} GB")


if __name__ == "__main__":
    typer.run(run_benchmark)
