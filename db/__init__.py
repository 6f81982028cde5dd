"""The ledger (the scheduler's database): hosts, the claims of instances on them, and the request queue."""
