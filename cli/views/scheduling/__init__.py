"""Prints decisions, tickets, explanations and history."""
