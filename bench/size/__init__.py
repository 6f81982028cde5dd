"""How time and memory grow with the fleet, the work and the input."""
