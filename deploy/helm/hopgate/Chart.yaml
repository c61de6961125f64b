apiVersion: v2
name: hopgate
description: A migration gateway from RabbitMQ to Amazon SNS and SQS
type: application
version: 0.1.0
appVersion: "0.1.0"
