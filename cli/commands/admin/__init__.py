"""Commands that check the configuration, set up the database and run the services."""
