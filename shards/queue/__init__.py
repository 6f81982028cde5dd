"""Answers the queue's requests for proposals."""
