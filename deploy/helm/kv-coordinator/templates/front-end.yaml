{{- $own := .Values.frontEnd }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty (dig "admin" "tls" nil .Values.config)) }}
{{- $grace := dig "listen" "shutdown_grace_seconds" 30 .Values.config | ceil }}
{{- $delay := dig "listen" "drain_delay_seconds" 0 .Values.config }}
{{- if kindIs "string" $delay }}
{{- fail "write config.listen.drain_delay_seconds as a plain number: the chart adds it to the pod's grace period" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "kv-coordinator.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kv-coordinator.labels" . | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "kv-coordinator.selector" (list . "front-end") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kv-coordinator.selector" (list . "front-end") | nindent 8 }}
        {{- with $own.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations:
        checksum/config: {{ include "kv-coordinator.config" . | sha256sum }}
        {{- with $own.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- include "kv-coordinator.pod" (list . "front-end" $own) | nindent 6 }}
      serviceAccountName: {{ include "kv-coordinator.account" . }}
      automountServiceAccountToken: {{ include "kv-coordinator.namespaces" . | fromJsonArray | empty | not }}
      terminationGracePeriodSeconds: {{ add $own.preStopSeconds (ceil $delay) $grace 15 }}
      containers:
        - name: front-end
          {{- include "kv-coordinator.container" . | nindent 10 }}
          command: [kv-coordinator, serve, --config, /etc/kv-coordinator/config.yaml]
          env:
            - name: ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "kv-coordinator.secret" . }}, key: ADMIN_KEY}
            - name: CONDUCTOR_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "kv-coordinator.secret" . }}, key: CONDUCTOR_KEY}
            {{- with $own.env }}{{ toYaml . | nindent 12 }}{{ end }}
          envFrom: {{ toJson $own.envFrom }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
            {{- if (.Values.picker).enabled }}
            - {name: picker, containerPort: 9002}
            - {name: picker-health, containerPort: 9003}
            {{- end }}
          startupProbe:
            httpGet: {path: /livez, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: admin, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ quote $own.preStopSeconds }}]
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/kv-coordinator, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tokenizers.volume }}
            - {name: tokenizers, mountPath: {{ quote .Values.tokenizers.mountPath }}, readOnly: true}
            {{- end }}
            {{- with $own.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: config
          configMap: {name: {{ include "kv-coordinator.name" . }}}
        - name: tmp
          emptyDir: {}
        {{- with .Values.tokenizers.volume }}
        - name: tokenizers
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with $own.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
