"""Records of the running routers and workers, of cancelled calls, and of the parts of large RPC messages."""
