# A shop in the middle of its move. `make demo` starts from this file.
rabbitmq:
  url: ${RABBITMQ_URL:-amqp://localhost}
  management_url: ${RABBITMQ_MANAGEMENT_URL:-} # empty: port 15672 of the same host
aws:
  region: eu-west-1
  prefix: shop-

exchanges:
  orders: {type: topic}

queues:
  billing: # still only in RabbitMQ
    stage: rabbitmq
    team: checkout
    bindings:
      - {exchange: orders, key: "order.*.paid"}
    max_receives: 5
  shipping: # its SQS consumer will read shop-shipping
    stage: rabbitmq
    team: checkout
    bindings:
      - {exchange: orders, key: "order.eu.*"}
    visibility_timeout: 1s
    max_receives: 3
  search.index: # the old consumers go on, and shop-search-index-mirror gets a copy
    stage: mirror
    bindings:
      - {exchange: orders, key: "#"}
  analytics: # a new consumer, which never had a RabbitMQ queue
    stage: sqs
    bindings:
      - {exchange: orders, key: "#.refunded"}
