apiVersion: v1
kind: ConfigMap
metadata: {{- include "hopgate.metadata" . | nindent 2 }}
data:
  hopgate.yaml: {{ toJson .Values.mapping }}
---
apiVersion: v1
kind: Service
metadata: {{- include "hopgate.metadata" . | nindent 2 }}
spec:
  selector: {{- include "hopgate.labels" . | nindent 4 }}
  # The board and the metrics matter most when a route is failing.
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 9670, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "hopgate.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "hopgate.labels" . | nindent 6 }}
{{- if .Values.serviceAccount.create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "hopgate.serviceAccount" . }}
  labels: {{- include "hopgate.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
{{- end }}
