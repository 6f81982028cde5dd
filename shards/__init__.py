"""The worker, which serves one shard (a subset of the hosts): it chooses hosts for requests and claims them."""
