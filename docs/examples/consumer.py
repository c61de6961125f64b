"""Prints the messages of an SQS queue that hopgate feeds, until it is empty."""

import base64
import sys

import boto3

sqs = boto3.client("sqs")
url = sqs.get_queue_url(QueueName=sys.argv[1])["QueueUrl"]
while messages := sqs.receive_message(
    QueueUrl=url, MessageAttributeNames=["All"], MaxNumberOfMessages=10, WaitTimeSeconds=2
).get("Messages"):
    for message in messages:
        attributes = {k: v.get("StringValue") for k, v in message["MessageAttributes"].items()}
        body = message["Body"].encode()
        if attributes.get("hopgate_encoding") == "base64":
            body = base64.b64decode(body)
        elif attributes.get("hopgate_encoding") == "empty":
            body = b""
        print(attributes.get("routing_key", ""), body.hex())
        sqs.delete_message(QueueUrl=url, ReceiptHandle=message["ReceiptHandle"])  # the ack
