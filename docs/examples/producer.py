"""Publishes one message to a topic: producer.py TOPIC_ARN ROUTING_KEY BODY."""

import sys

import boto3

topic, key, body = sys.argv[1:]
words = len(key.split("."))
boto3.client("sns").publish(
    TopicArn=topic,
    Message=body,
    MessageAttributes={
        "routing_key": {"DataType": "String", "StringValue": key},
        "routing_path": {"DataType": "String", "StringValue": f"{words}.{key}.{words}"},
    },
)
