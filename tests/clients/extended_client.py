"""Prints one message of the queue, as Amazon's extended client reads it, and deletes it."""

import sys

import boto3
import sqs_extended_client  # noqa: F401  (it extends boto3's client when imported)

sqs = boto3.client("sqs")
sqs.large_payload_support = "unused"
sqs.delete_payload_from_s3 = True
reply = sqs.receive_message(QueueUrl=sys.argv[1], MessageAttributeNames=["All"], WaitTimeSeconds=20)
(message,) = reply["Messages"]
sys.stdout.buffer.write(message["Body"].encode())
sqs.delete_message(QueueUrl=sys.argv[1], ReceiptHandle=message["ReceiptHandle"])
