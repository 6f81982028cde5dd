"""Records of the running routers and workers, and the clean-up of old rows."""
