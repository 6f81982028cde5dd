"""Transactions that create, change and end claims. A claim records that an instance uses capacity on a node."""
