"""Runs mq-bridge from the broker at RABBITMQ_URL, with the route that is given as JSON."""

import json
import os
import sys

import mq_bridge

config = json.loads(sys.argv[1])
config["bench"]["input"]["amqp"]["url"] = os.environ["RABBITMQ_URL"]
mq_bridge.Route.from_config(config, "bench").run()
