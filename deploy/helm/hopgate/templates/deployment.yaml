apiVersion: apps/v1
kind: Deployment
metadata: {{- include "hopgate.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {{- include "hopgate.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "hopgate.labels" . | nindent 8 }}
      annotations:
        checksum/mapping: {{ .Values.mapping | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "hopgate.serviceAccount" . }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      # A Service named rabbitmq or hopgate would otherwise add variables of its own.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "hopgate.labels" . | nindent 14 }}
      containers:
        - name: hopgate
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, --json, --config, /etc/hopgate/hopgate.yaml, --listen, "0.0.0.0:9670"{{ if .Values.apply }}, --apply{{ end }}]
          env: {{ toJson .Values.env }}
          {{- with .Values.existingSecret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: http, containerPort: 9670}
          # /healthz depends on neither AWS nor RabbitMQ, so no outage restarts a pod.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: mapping, mountPath: /etc/hopgate, readOnly: true}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/hopgate-tls, readOnly: true}
            {{- end }}
      volumes:
        - name: mapping
          configMap: {name: {{ include "hopgate.name" . }}}
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
