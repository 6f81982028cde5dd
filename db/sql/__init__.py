"""Connections, transactions and the differences between databases."""
