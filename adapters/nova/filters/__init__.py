"""The filters that read what only Nova reports or asks. The engine has the rest of those that Nova has."""
