"""Records of the running routers and workers, and of cancelled calls."""
