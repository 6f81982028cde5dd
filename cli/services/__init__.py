"""Runs routers, workers and the service that mirrors Nova's databases, each as a process."""
