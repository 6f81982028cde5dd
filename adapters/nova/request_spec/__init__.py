"""Translates Nova's RequestSpec into a shardsched `Request`."""
