"""Decisions for queued requests: gangs (requests placed all or nothing), preemption, and the order of the queue."""
