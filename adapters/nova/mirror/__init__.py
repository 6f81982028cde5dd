"""The mirror: a copy of Nova's API, cell and Placement data in shardsched's own database (the ledger)."""
