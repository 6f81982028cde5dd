"""Calling and serving over RabbitMQ, with oslo.messaging."""
