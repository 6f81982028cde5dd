"""Runs the durable queue of submitted requests. Its state is in the ledger, and only the leader router processes it."""
