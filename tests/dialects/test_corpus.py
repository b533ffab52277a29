"""Score the call formats on the outside corpus of schemas, and count the steps that a Kimi K3 call takes.

PYTHONPATH=tests python tests/dialects/test_corpus.py [FORMAT ...]
"""

import sys

import pytest

from dialects import corpus, helpers
from support.checkpoints import SHARED_DATA_DIRECTORY, needs_shared
from surecall.config.checkpoint import Checkpoint
from surecall.tokenizer.loader import load_tokenizer


def main(families: list[str]) -> None:
    if not SHARED_DATA_DIRECTORY.exists():
        sys.exit(f"The corpus is not in {SHARED_DATA_DIRECTORY}.")
    for family in families:
        counts, mismatches = corpus.score_cases(family, corpus.load_object_cases())
        print(
            f"{family}: {counts['rejected']} of {counts['schemas']} schemas rejected;"
            f" invalid delivered {counts['invalid delivered']}/{counts['invalid']}"
            f" ({counts['invalid stopped by the grammar']} stopped by the grammar);"
            f" valid delivered {counts['valid delivered']}/{counts['valid']},"
            f" shuffled {counts['shuffled delivered']}/{counts['shuffled']};"
            f" {counts['valid with undeclared keys']} valid ones use undeclared keys"
        )
        for mismatch in mismatches:
            print(f"  {mismatch}")
    means = corpus.count_sampled_steps(
        "k3", load_tokenizer(Checkpoint.open(str(SHARED_DATA_DIRECTORY / "tokenizers/kimi_k3")))
    )
    print(f"k3: a call has {means['tokens']:.1f} tokens, of which {means['steps']:.1f} are sampled")


@needs_shared
@pytest.mark.parametrize("family", ["hermes", "k3", "qwen"])
def test_corpus_sample_delivers_exactly_the_valid_instances(family):
    counts, mismatches = corpus.score_cases(family, list(corpus.load_object_cases())[::4])
    assert counts["valid"] > 100
    assert not mismatches


@needs_shared
def test_k3_call_needs_few_sampled_steps():
    tokenizer = load_tokenizer(Checkpoint.open(str(SHARED_DATA_DIRECTORY / "tokenizers" / "kimi_k3")))
    assert corpus.count_sampled_steps("k3", tokenizer, 100)["steps"] <= 24


if __name__ == "__main__":
    main(sys.argv[1:] or list(helpers.CALL_FORMATS))
