"""Tokenizers that keep special tokens apart from text."""
