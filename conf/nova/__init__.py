"""Builds the settings that come from nova.conf."""
