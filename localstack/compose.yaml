# The same two servers on the same ports, for people with Docker. It has not been run here:
# the tests and the demo use stack.py.
#
#   docker compose -f localstack/compose.yaml up --wait
#   eval "$(localstack/stack.py env)"
name: hopgate
services:
  rabbitmq:
    image: rabbitmq:${RABBITMQ_VERSION:-4.2.5}-management
    ports: ["127.0.0.1:21670:5672", "127.0.0.1:21671:15672"]
    healthcheck:
      test: [CMD, gosu, rabbitmq, rabbitmq-diagnostics, -q, check_port_connectivity]
      interval: 5s
      retries: 30
  localstack:
    # The last release that needs no account.
    image: localstack/localstack:4.14.0
    ports: ["127.0.0.1:21674:4566"]
    environment:
      SERVICES: sns,sqs,s3,sts,cloudformation
      SQS_ENDPOINT_STRATEGY: "off"
      LOCALSTACK_HOST: 127.0.0.1:21674
      DISABLE_EVENTS: "1"
