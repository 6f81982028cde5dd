"""Deciding for queued requests: gangs, room that is made or waited for, and the order of the queue."""
