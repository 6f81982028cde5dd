"""Private RabbitMQ, MariaDB and PostgreSQL servers, each in a temporary folder and on free loopback ports.

with MariaDB() as server:
    url = server.new_database()
"""

from harness.servers_base import NotInstalled, Process, ServerFailed, free_port
from harness.servers_galera import Galera
from harness.servers_rabbitmq import RabbitMQ
from harness.servers_sql import MariaDB, PostgreSQL

__all__ = ["Galera", "MariaDB", "NotInstalled", "PostgreSQL", "Process", "RabbitMQ", "ServerFailed", "free_port"]
