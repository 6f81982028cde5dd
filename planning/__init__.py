"""Saying what would happen, by running the real router and workers on a copy of the ledger."""
