"""The rules that the engine decides by and that the claim rechecks, written once for both."""
