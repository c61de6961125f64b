"""Publishes one reading at each quality of service, through RabbitMQ's MQTT plugin."""

import sys

from paho.mqtt import publish

port, vhost = sys.argv[1:]
publish.multiple(
    [("devices/7/heat", "qos 0", 0, False), ("devices/7/heat", "qos 1", 1, False)],
    hostname="127.0.0.1",
    port=int(port),
    auth={"username": f"{vhost}:guest", "password": "guest"},
)
