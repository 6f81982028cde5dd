"""The state that a worker keeps in memory, and the lock that guards it."""
