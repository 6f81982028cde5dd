"""Generates fleets, settings and requests, and evaluates them with both nova-scheduler's code and shardsched."""
