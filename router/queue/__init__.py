"""Runs the durable queue. Its state is in the ledger, and the router that is the leader does the work."""
