"""Records of the running routers and workers, and their clean-up tasks."""
