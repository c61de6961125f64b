image:
  # No image is published. Build deploy/Dockerfile, and name your own registry here.
  repository: hopgate
  tag: "" # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicas: 2
maxUnavailable: 1

# The mapping, as text: --set-file mapping=hopgate.yaml. Keep passwords out of it.
# Replicas follow the applied state, so a stage change needs no upgrade of the chart.
mapping: |
  rabbitmq:
    url: ${RABBITMQ_URL}
# Create what is missing at start. The role then needs the `apply` policy too.
apply: false

# An existing Secret. Its keys, such as RABBITMQ_URL, become environment variables.
existingSecret: hopgate
# An existing Secret with the PEM files that rabbitmq.tls names, mounted at /etc/hopgate-tls.
tlsSecret: ""
env: []

serviceAccount:
  create: true
  name: "" # default: the release's name
  # For IAM roles for service accounts: eks.amazonaws.com/role-arn. Pod Identity needs none.
  annotations: {}

# Longer than gateway.drain_timeout.
terminationGracePeriodSeconds: 45
resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 768Mi}
podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "9670"
nodeSelector: {}
tolerations: []
