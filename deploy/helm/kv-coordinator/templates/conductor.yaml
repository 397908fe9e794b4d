{{- $own := .Values.conductor }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "kv-coordinator.name" . }}-conductor
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kv-coordinator.labels" . | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  serviceName: {{ include "kv-coordinator.name" . }}-conductor
  podManagementPolicy: Parallel
  minReadySeconds: {{ $own.minReadySeconds }}
  selector:
    matchLabels: {{- include "kv-coordinator.selector" (list . "conductor") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kv-coordinator.selector" (list . "conductor") | nindent 8 }}
        {{- with $own.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      annotations: {{ toJson $own.podAnnotations }}
    spec:
      {{- include "kv-coordinator.pod" (list . "conductor" $own) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: conductor
          {{- include "kv-coordinator.container" . | nindent 10 }}
          command:
            - kv-conductor
            - {{ printf "--host=%s" .Values.bindAddress | quote }}
            - --port=13333
            - --snapshot-file=/var/lib/kv-conductor/index
            - --log-format={{ dig "logging" "format" "text" .Values.config }}
            - --log-level={{ dig "logging" "level" "info" .Values.config }}
          env:
            - name: KV_CONDUCTOR_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "kv-coordinator.secret" . }}, key: CONDUCTOR_KEY}
          ports:
            - {name: conductor, containerPort: 13333}
          startupProbe:
            httpGet: {path: /health, port: conductor}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: conductor}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: conductor}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson $own.resources }}
          volumeMounts:
            - {name: snapshot, mountPath: /var/lib/kv-conductor}
      {{- if not $own.persistence.enabled }}
      volumes:
        - name: snapshot
          emptyDir: {}
      {{- else }}
  volumeClaimTemplates:
    - metadata: {name: snapshot}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote $own.persistence.size }}}
      {{- end }}
