"""Finds allocations on nested and sharing resource providers, as Placement's GET /allocation_candidates does."""
