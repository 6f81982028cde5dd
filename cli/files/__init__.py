"""Inventories and requests as files: reading them as people write them, and writing them back."""
