"""Publishes one message to a topic: producer.py TOPIC_ARN ROUTING_KEY BODY."""

import sys
import uuid

import boto3

topic, key, body = sys.argv[1:]
words = len(key.split("."))
# A FIFO topic needs both. This group suits `order_by: routing_key`; `hopgate route` shows yours.
ids = {"MessageGroupId": key, "MessageDeduplicationId": str(uuid.uuid4())}
boto3.client("sns").publish(
    TopicArn=topic,
    Message=body,
    MessageAttributes={
        "routing_key": {"DataType": "String", "StringValue": key},
        "routing_path": {"DataType": "String", "StringValue": f"{words}.{key}.{words}"},
    },
    **(ids if topic.endswith(".fifo") else {}),
)
