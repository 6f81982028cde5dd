"""Stores hosts, aggregates, images and daemon sets."""
