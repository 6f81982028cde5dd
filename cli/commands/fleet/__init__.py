"""Commands that list and change hosts, aggregates and daemon sets."""
