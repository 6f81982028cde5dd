"""Stores the mirror: the ledger's copy of a Nova cloud's nodes, aggregates and allocations."""
