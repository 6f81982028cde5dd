"""Keeping a copy of Nova's fleet in the ledger, read from the API, cell and Placement databases."""
