"""Transactions that create, change and end claims."""
