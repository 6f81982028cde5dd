"""Validation of requests and inventories, whether they come from a file or over RPC."""
