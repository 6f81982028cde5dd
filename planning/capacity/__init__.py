"""Works out how much still fits, and which hosts to add."""
