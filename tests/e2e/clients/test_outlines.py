"""The Outlines example of docs/clients.md."""

import re

from support.clients import read_code_blocks


def test_valid_structured_output_is_unchanged(server, run_snippets):
    for text in ['{"name": "Paris", "population": 2100000}', "1889-03-31", "positive", "7+11"]:
        server.engine.queue_response("Let me recall.", text)

    names = run_snippets(*read_code_blocks("Outlines"))

    assert names["city"].model_dump() == {"name": "Paris", "population": 2100000}
    assert [names["date"], names["mood"], names["terms"]] == ["1889-03-31", "positive", "7+11"]


def test_invalid_structured_output_is_constrained_or_repaired(server, run_snippets):
    cities = [f'{{"name": "Paris", "population": {population}}}' for population in (-2, 2)]
    for text in [*cities, "March 1889", "neutral", "7 plus 11"]:
        server.engine.queue_response(text=text)

    names = run_snippets(*read_code_blocks("Outlines"))

    assert names["city"].population == 2
    assert re.fullmatch(r"\d{4}-\d{2}-\d{2}", names["date"])
    assert names["mood"] in ("positive", "negative")
    assert re.fullmatch(r"7[0-9]*(\+[0-9]+)+", names["terms"])
    assert len(server.engine.requests) == 5
