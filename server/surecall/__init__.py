"""Surecall: an inference server whose tool calls are always valid."""
