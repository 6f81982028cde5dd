"""Logs in to OpenStack services through Keystone."""
