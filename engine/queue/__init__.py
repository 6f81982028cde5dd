"""Decisions for queued requests: gangs, preemption, and the order of the queue."""
