"""Computes the fleet's remaining capacity, and which hosts to add."""
