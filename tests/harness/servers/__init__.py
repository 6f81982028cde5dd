"""Private RabbitMQ, MariaDB and PostgreSQL servers, each in a temporary folder and on free loopback ports.

with MariaDB() as server:
    url = server.new_database()
"""

from harness.servers.base import NotInstalled, Process, ServerFailed, free_port
from harness.servers.galera import Galera
from harness.servers.rabbitmq import RabbitMQ
from harness.servers.sql import MariaDB, PostgreSQL

__all__ = ["Galera", "MariaDB", "NotInstalled", "PostgreSQL", "Process", "RabbitMQ", "ServerFailed", "free_port"]
