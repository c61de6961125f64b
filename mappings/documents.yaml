# Documents: headers and fanout exchanges, large bodies, and an AWS side that Terraform owns.
rabbitmq:
  url: ${RABBITMQ_URL:-amqp://localhost/documents}
aws:
  region: us-east-1
  prefix: docs-
  provision: false # deploy `hopgate export terraform`; hopgate only checks it
  bucket: example-large-messages # for bodies that SNS and SQS cannot take

exchanges:
  documents:
    type: headers
    inbound: true # the new scanner already publishes to the topic docs-documents-inbound
    max_message_size: 1 MiB
  cache.flush: {type: fanout}

queues:
  invoices:
    stage: sqs
    bindings:
      - {exchange: documents, match: any, headers: {kind: invoice, legacy_type: 7}}
  archive:
    stage: mirror
    bindings:
      - {exchange: documents, match: all, headers: {signed: "yes", case_id: null}} # null: any value
  preview.cache: &cache
    stage: rabbitmq
    retention: 1h
    bindings: [{exchange: cache.flush}]
  search.cache:
    <<: *cache
    stage: 5%
