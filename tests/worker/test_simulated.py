"""The simulated GPU generates its scripts, and its state checker detects scheduler errors."""

import pytest

from support.checkpoints import download_smollm2
from support.vllm import WORKER_SECRET
from surecall.bench.simulator import get_platform_class
from surecall.bench.simulator.checkpoints import create_stub_checkpoint
from surecall.bench.simulator.control import SimulatorSettings
from surecall.bench.simulator.servers import probe_jump_forward
from surecall.config.environment import SIMULATED_GPU_VARIABLE
from surecall.tokenizer.loader import load_tokenizer
from surecall.worker.decoding_modes import PLAIN_SETTINGS

pytestmark = pytest.mark.vllm


@pytest.fixture
def engine(get_engine):
    return get_engine(async_scheduling=True)


def decode_response(engine, response):
    assert response.tokens[-1] == engine.gpu.tokenizer.eos_token_id
    return engine.gpu.tokenizer.decode_text(response.tokens[:-1])


def test_plugin_is_inactive_without_its_variable(monkeypatch):
    monkeypatch.delenv(SIMULATED_GPU_VARIABLE, raising=False)
    assert get_platform_class() is None


def test_probe_detects_jump_forward(k3_worker):
    assert probe_jump_forward(k3_worker, WORKER_SECRET)


def test_last_tag_selects_the_script(engine):
    first, second = engine.gpu.add_scripts(["One.", "Two."])
    assert decode_response(engine, engine.generate(f"{second} then {first}" + " padding" * 300)) == "One."
    assert decode_response(engine, engine.generate(f"{first} then {second}")) == "Two."
    assert decode_response(engine, engine.generate("no tag")) == ""


def test_prompt_that_ends_inside_its_script_resumes_it(engine):
    tag = engine.gpu.add_script("The weather is sunny.<|close|>")
    assert decode_response(engine, engine.generate(f"{tag} The weather is su")) == "nny.<|close|>"


def test_script_that_violates_the_grammar_gives_equal_output_with_and_without_jumps(engine, get_engine):
    grammar = '%llguidance {}\nstart: "the number is " /[0-9]{3}/ ", said " /[a-z]+/ "."'
    outputs = []
    for current_engine in (engine, get_engine(PLAIN_SETTINGS)):
        off_script_count = current_engine.gpu.read_stats().off_script
        tag = current_engine.gpu.add_script("the number is ten, said nobody.")
        prompt = current_engine.gpu.encode_script(tag + " ." * 20)[:20]
        response = current_engine.generate(prompt, grammar=grammar, seed=1)
        outputs.append(decode_response(current_engine, response))
        assert current_engine.gpu.read_stats().off_script == off_script_count + 1
    assert outputs[0] == outputs[1]
    assert outputs[0][14:17].isdigit()
    assert outputs[0].endswith(", said nobody.")


def test_step_time_is_the_base_time_plus_a_time_per_token(get_engine, monkeypatch):
    engine, sleep_durations = get_engine(), []
    monkeypatch.setattr("time.perf_counter", lambda: engine.worker.busy_until // 1000 * 1000)
    monkeypatch.setattr("time.sleep", sleep_durations.append)
    monkeypatch.setattr(engine.worker, "busy_until", 0.0)
    engine.gpu.apply_settings(SimulatorSettings(20, 0.05))
    try:
        engine.generate(list(range(1000, 1100)), max_tokens=1)
    finally:
        engine.gpu.apply_settings(SimulatorSettings(0, 0))
    assert sleep_durations[0] == pytest.approx(0.020 + 100 * 0.00005)


def skip_position(step):
    step.scheduled_cached_reqs.num_computed_tokens[0] += 1


def drop_blocks(step):
    step.scheduled_cached_reqs.new_block_ids[0] = None


def add_unknown_token(step):
    step.num_scheduled_tokens[step.scheduled_cached_reqs.req_ids[0]] += 1


@pytest.mark.parametrize(
    ("corrupt_step", "message"),
    [(skip_position, "scheduler is at"), (drop_blocks, "no block"), (add_unknown_token, "lacks some")],
)
def test_state_checker_rejects_a_corrupted_step(create_engine, corrupt_step, message):
    engine = create_engine()
    schedule = engine.scheduler.schedule

    def schedule_corrupted(*arguments):
        if (step := schedule(*arguments)).scheduled_cached_reqs.req_ids:
            corrupt_step(step)
        return step

    engine.scheduler.schedule = schedule_corrupted
    with pytest.raises(RuntimeError, match=message):
        engine.generate("Hello", "…<|close|>" + " a" * 20 + "…<|close|>")


@pytest.mark.parametrize(
    ("cache_name", "message"), [("slots", "other tokens"), ("states", "recurrent state")]
)
def test_state_checker_rejects_a_wrong_cache_hit(create_engine, cache_name, message):
    engine = create_engine(recurrent=True)
    engine.generate("word " * 40)
    assert engine.generate("word " * 40).cached == 32
    for block in range(100):
        getattr(engine.worker.state_checker, cache_name)[block] = 5
    with pytest.raises(RuntimeError, match=message):
        engine.generate("word " * 40)


def test_stub_checkpoint_keeps_tokenizer_template_and_stop_tokens(tmp_path):
    source = download_smollm2()
    copy = create_stub_checkpoint(source, tmp_path / "copy", max_model_len=100_000)
    assert (copy.template, copy.stop_tokens) == (source.template, source.stop_tokens)
    assert load_tokenizer(copy).token_bytes == load_tokenizer(source).token_bytes
    assert copy.config["max_position_embeddings"] == 100_000
    assert not list(copy.directory.glob("*.safetensors"))
