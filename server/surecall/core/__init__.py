"""Types and utilities that every package may import."""
