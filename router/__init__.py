"""The scheduling API: routes, dispatch and failover."""
