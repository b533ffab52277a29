"""The code that runs inside vLLM's processes.

It patches nothing, but depends on these internals of vLLM, which is why the launcher pins its version.
`tests/worker/test_vllm_internals.py` checks that each exists and that each override has its signature.

- `Scheduler`: `_handle_blocked_waiting_request`, `_get_local_prefix_cache_hit`, `_preempt_request`,
  `_update_request_with_output`, `_refresh_queued_workload`, `_enqueue_waiting_request` and `_free_request`.
- `Scheduler.has_requests`: it starts the self-test, and once returns False to skip the engine's sleep.
- `Scheduler.grammar_compile_error_reqs`: admission control rejects a request through it.
- `StructuredOutputManager.backends`, whose guidance backend is replaced.
- `StructuredOutputsParams._backend`, which the self-test sets.
- `Worker._make_model_runner`, `GPUModelRunner._init_runtime_state`, `RejectionSampler._verify` and
  `_apply_grammar_bitmask_kernel`.
"""
