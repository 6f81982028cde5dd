"""Private brokers and database servers, each in a temporary folder and on free loopback ports.

with MariaDB() as server:
    url = server.new_database()
"""

from harness.servers.base import NotInstalled, Process, ServerFailed, free_port
from harness.servers.galera import Galera
from harness.servers.rabbitmq import RabbitMQ, RabbitMQ4
from harness.servers.sql import MariaDB, MySQL, PgBouncer, PostgreSQL

__all__ = [
    "Galera",
    "MariaDB",
    "MySQL",
    "NotInstalled",
    "PgBouncer",
    "PostgreSQL",
    "Process",
    "RabbitMQ",
    "RabbitMQ4",
    "ServerFailed",
    "free_port",
]
