"""Helpers for threads: retries, periodic tasks and coalesced calls."""
