"""Parses and builds Nova's versioned objects, without importing Nova."""
