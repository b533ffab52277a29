"""What runs beside and inside vLLM."""
