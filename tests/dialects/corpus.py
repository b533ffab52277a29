"""Scores a call format on the outside corpus of schemas and labelled instances."""

import json
import random
from collections import Counter

from dialects import helpers
from support.checkpoints import SHARED_DATA_DIRECTORY
from surecall.core.errors import InvalidRequestError


def load_object_cases():
    """Schemas that allow an object, each with its instances that are objects."""
    for line in (SHARED_DATA_DIRECTORY / "schemas.jsonl").read_text().splitlines():
        case = json.loads(line)
        instances = [(item["valid"], json.loads(item["json"])) for item in case["instances"]]
        objects = [(valid, value) for valid, value in instances if isinstance(value, dict)]
        if isinstance(case["schema"], dict) and "object" in case["schema"].get("type", "object"):
            yield case["id"], case["schema"], objects


def shuffle_keys(value, rng):
    if isinstance(value, dict):
        return {key: shuffle_keys(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffle_keys(item, rng) for item in value] if isinstance(value, list) else value


def _has_undeclared_key(family, tool, value):
    failure = (
        helpers.CALL_FORMATS[family]
        .compile_tool(tool, helpers.get_small_tokenizer())
        .validate_value(json.dumps(value))
    )
    return failure is not None and failure.message.endswith("is not a declared key")


def score_cases(family, cases):
    """Counts of outcomes, and a line for each unexpected outcome."""
    counts, mismatches, rng = Counter(), [], random.Random(0)
    for name, schema, instances in cases:
        tool = helpers.build_tool(schema)
        counts["schemas"] += 1
        try:
            helpers.create_matcher(family, [tool])
        except InvalidRequestError as error:
            counts["rejected"] += 1
            mismatches.append(f"rejected {name}: {error}")
            continue
        for valid, value in instances:
            if valid and _has_undeclared_key(family, tool, value):
                counts["valid with undeclared keys"] += 1
                continue
            variants = {"valid": value, "shuffled": shuffle_keys(value, rng)} if valid else {"invalid": value}
            for label, variant in variants.items():
                result = helpers.get_outcome(family, tool, variant)
                delivered = json.dumps(result) == json.dumps(variant)
                counts[label] += 1
                counts[f"{label} delivered"] += delivered
                counts["invalid stopped by the grammar"] += not valid and result == "grammar"
                if delivered != valid:
                    mismatches.append(f"{label} {name}: {str(result)[:40]} for {json.dumps(variant)[:200]}")
    return counts, mismatches


def count_sampled_steps(family, tokenizer, count=None):
    """Mean tokens of a call, and how many of them are not forced, with 20 declared tools."""
    calls = [json.loads(line) for line in (SHARED_DATA_DIRECTORY / "calls.jsonl").read_text().splitlines()]
    tools = [helpers.build_tool(call["schema"], call["name"]) for call in calls]
    totals = Counter()
    indexes = range(0, len(calls), len(calls) // (count or len(calls)))
    for index in indexes:
        declared_tools = {item.name: item for item in [*tools[index // 20 * 20 :][:20], tools[index]]}
        matcher = helpers.create_matcher(family, declared_tools.values(), tokenizer)
        text = helpers.render_call(family, calls[index]["arguments"], tools[index].name, tokenizer)
        tokens = helpers.encode_call(family, text, tokenizer)
        totals["tokens"] += len(tokens)
        while tokens:
            forced = matcher.compute_ff_tokens()
            step = forced if forced and forced == tokens[: len(forced)] else tokens[:1]
            totals["steps"] += step is not forced
            assert matcher.consume_tokens(step), text
            tokens = tokens[len(step) :]
    return {name: total / len(indexes) for name, total in totals.items()}
