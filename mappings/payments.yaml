# Payments: order matters, producers retry, and the broker is a cluster.
rabbitmq:
  url: # the nodes of one cluster, tried in turn
    - amqps://hopgate:${RABBITMQ_PASSWORD:-change-me}@rabbit-1.example.com/payments
    - amqps://hopgate:${RABBITMQ_PASSWORD:-change-me}@rabbit-2.example.com/payments
aws:
  region: eu-central-1
  prefix: pay-

gateway:
  dedup:
    key: header:idempotency_key # these producers set no message_id
    window: 30m
    store: ${VALKEY_URL:-} # shared by the replicas, if it is set

exchanges:
  # The routing key is the kind of movement. Each account's movements stay in order.
  accounts: {type: direct, order_by: "json:/account/id"}

queues:
  balances: # FIFO, like its exchange
    stage: 100%
    bindings:
      - {exchange: accounts, key: credit}
      - {exchange: accounts, key: debit}
    pin_headers: [tenant] # always an attribute of its own
  fraud.screening: # needs no order, so it is a standard queue and can take a share
    stage: 25%
    order_by: none
    bindings:
      - {exchange: accounts, key: debit}
  ledger: # a work queue, fed through the default exchange
    stage: 100%
    order_by: header:account_id
    visibility_timeout: 2m
