"""The HTTP client of a pool of vLLM workers."""
