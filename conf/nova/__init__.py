"""Reads nova.conf."""
