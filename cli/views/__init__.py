"""How results are drawn for people."""
