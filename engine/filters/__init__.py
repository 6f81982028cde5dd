"""The optional filters, which a shard enables by name. The rules that always apply are in `constraints`."""
