{{- define "hopgate.name" -}}
{{ .Release.Name | trunc 63 | trimSuffix "-" | quote }}
{{- end }}

{{- define "hopgate.labels" -}}
app.kubernetes.io/name: hopgate
app.kubernetes.io/instance: {{ include "hopgate.name" . }}
{{- end }}

{{- define "hopgate.metadata" -}}
name: {{ include "hopgate.name" . }}
labels: {{- include "hopgate.labels" . | nindent 2 }}
{{- end }}

{{- define "hopgate.serviceAccount" -}}
{{ .Values.serviceAccount.name | default .Release.Name | quote }}
{{- end }}
