"""The optional weighers. Those that Nova also has keep Nova's names."""
