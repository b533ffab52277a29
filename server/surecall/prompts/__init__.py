"""Renders a request as prompt token ids. Client text never becomes a special token."""
