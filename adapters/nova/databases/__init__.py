"""Direct access to Nova's and Placement's databases."""
