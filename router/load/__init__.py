"""Reads measured load from Prometheus, and stores it in the ledger."""
