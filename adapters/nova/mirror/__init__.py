"""The mirror: a copy of a Nova cloud in the ledger, read from the API, cell and Placement databases."""
