"""Benchmarks that start their own servers or engines."""
