"""Running the durable queue. Its state is in the ledger, and whichever router holds the lease does the work."""
