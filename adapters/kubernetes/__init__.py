"""Kubernetes' formats and protocols."""
