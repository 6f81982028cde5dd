"""Deciding which hosts. Pure: no RPC, SQL, global configuration or clock."""
