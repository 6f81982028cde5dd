"""Works out allocations on nested and sharing providers, as Placement's allocation candidates would give them."""
