"""Replays a trace of requests on a copy of the scheduler's database."""
