"""Reads changed rows from Nova's and Placement's databases."""
