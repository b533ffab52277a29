"""Real weights give the same greedy tokens with and without jumps and drafts, and the self-test checks it."""

import pytest

from support.checkpoints import SMALL_MODEL
from surecall.config.checkpoint import Checkpoint, download_files
from surecall.worker.decoding_modes import PLAIN_SETTINGS
from surecall.worker.settings import PluginSettings

pytestmark = pytest.mark.vllm

PROMPT = "<|im_start|>user\nDescribe Paris as JSON.<|im_end|>\n<|im_start|>assistant\n"
GRAMMAR = """%llguidance {}
start: "{\\"city\\": \\"" WORDS "\\", \\"the country it lies in\\": \\"" WORDS known
known: "\\", \\"known for\\": \\"" WORDS "\\"}"
WORDS: /[A-Za-z ]{1,24}/"""


@pytest.fixture(scope="module")
def smollm2():
    return Checkpoint(SMALL_MODEL, download_files(SMALL_MODEL, ["*.json", "model.safetensors"]))


@pytest.mark.weights
def test_real_weights_give_the_same_tokens_with_and_without_jumps(create_engine, smollm2):
    accelerated = create_engine(PluginSettings(), checkpoint=smollm2, weights=True)
    jumped = accelerated.submit_request(PROMPT, grammar=GRAMMAR)
    accelerated.run_until_idle()
    assert accelerated.scheduler.self_test_passed
    copied = accelerated.gpu.tokenizer.decode_text(
        accelerated.scheduler.continuations["surecall-self-test-accelerated"].tokens
    )
    assert "harbour.\nSeven amber foxes counted" in copied, "the self-test must depend on the jumped tokens"
    plain = create_engine(PLAIN_SETTINGS, checkpoint=smollm2, weights=True).generate(PROMPT, grammar=GRAMMAR)
    assert jumped.tokens == plain.tokens
    assert "France" in accelerated.gpu.tokenizer.decode_text(plain.tokens)
    assert len(jumped.chunks) <= len(plain.chunks) - 10


@pytest.mark.weights
def test_a_runner_that_corrupts_drafts_fails_the_self_test_and_decodes_plainly(
    create_engine, smollm2, monkeypatch
):
    engine = create_engine(PluginSettings(), checkpoint=smollm2, weights=True)
    sample = engine.worker.sample_sequence

    def sample_with_corrupted_drafts(sequence, masks):
        network = engine.worker.models[sequence.id]
        feed = network.run_forward
        with monkeypatch.context() as patch:
            patch.setattr(network, "run_forward", lambda tokens, end: feed([300] * end, end))
            return sample(sequence, masks)

    monkeypatch.setattr(engine.worker, "sample_sequence", sample_with_corrupted_drafts)
    response = engine.generate(PROMPT, "Paris is the capital of France.")
    assert engine.scheduler.self_test_passed is False
    assert response.chunks == [[token] for token in response.tokens]
    assert engine.gpu.tokenizer.decode_text(response.tokens[:-1]) == "Paris is the capital of France."


def test_an_aborted_self_test_blocks_no_request(create_engine):
    engine = create_engine(PluginSettings())
    from vllm.v1.request import RequestStatus

    engine.run_step()
    assert engine.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED) == []
    assert engine.generate("Hello", "Good morning.").finish == "stop"
    assert engine.scheduler.self_test_passed is False


@pytest.mark.parametrize(
    ("jumped", "mismatch"),
    [([1, 2, 3], None), ([1, 8, 5], None), ([1, 9, 3], 1), ([1, 7, 3], 1), ([1, 2], 2), ([], 0)],
)
def test_only_a_near_tie_explains_a_difference(get_engine, jumped, mismatch):
    get_engine(async_scheduling=True)  # vLLM settles on a platform when it is first imported.
    from surecall.worker.plugin.self_test import Continuation, find_first_mismatch

    plain = Continuation([1, 2, 3], [{1: -0.1}, {2: -0.7, 8: -0.8, 9: -4.0}, {3: -0.1}])
    assert find_first_mismatch(plain, jumped) == mismatch
