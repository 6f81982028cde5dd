"""Implements `select_destinations`: chooses hosts and claims them."""
