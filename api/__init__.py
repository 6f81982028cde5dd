"""Requests, hosts and decisions, their validation, and the client."""
