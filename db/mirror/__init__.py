"""Writes the ledger's copy of a Nova cloud."""
