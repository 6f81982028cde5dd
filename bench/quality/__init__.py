"""How good the chosen hosts are."""
