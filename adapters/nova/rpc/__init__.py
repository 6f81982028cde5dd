"""Serves nova-scheduler's RPC API."""
