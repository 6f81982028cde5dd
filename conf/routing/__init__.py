"""The configured routes, which are the rules that send a request to shards."""
