"""The periodic tasks that nova-scheduler runs besides scheduling."""
