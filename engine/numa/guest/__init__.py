"""Foreseeing where a host that does its own pinning will put a guest.

The rest of `fitting` looks for the best layout. Here only the host's own choice counts, good or bad, because that is
what the next guest will find.
"""
