"""Runs the weighers and ranks hosts by their scores."""
