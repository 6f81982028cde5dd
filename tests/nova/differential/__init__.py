"""Generated fleets, settings and requests, and what stock Nova and shardsched each make of them."""
