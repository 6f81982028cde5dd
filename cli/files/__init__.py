"""Reads inventories, requests and traces from files, and writes inventories."""
