"""Rates and latency without Nova."""
