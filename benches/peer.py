"""Runs mq-bridge with the configuration that is given as JSON."""

import json
import sys

import mq_bridge

mq_bridge.Route.from_config(json.loads(sys.argv[1]), "bench").run()
