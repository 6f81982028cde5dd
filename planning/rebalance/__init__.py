"""Plans moves that drain hosts, repair constraint violations and consolidate instances."""
