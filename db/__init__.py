"""The ledger: the schema, claims, the inventory and each shard's view of it."""
