"""RPC clients and servers, built on oslo.messaging and RabbitMQ."""
