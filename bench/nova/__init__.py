"""Rates and latency with real Nova and Placement. These benchmarks need tox's `nova` environment."""

import stack  # noqa: F401  # This points Nova at loopback, and must come before any import of Nova.
