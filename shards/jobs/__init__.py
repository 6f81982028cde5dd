"""Decides and commits the requests of a batch. A job is one request while a worker handles it."""
