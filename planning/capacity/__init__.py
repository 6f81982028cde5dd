"""Computes how much still fits, and which hosts to add."""
