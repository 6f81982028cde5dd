"""Runs routers, workers and the Nova sync as processes."""
