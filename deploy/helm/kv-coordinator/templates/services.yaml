apiVersion: v1
kind: Service
metadata:
  name: {{ include "kv-coordinator.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kv-coordinator.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "kv-coordinator.selector" (list . "front-end") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
# Apart from the inference Service, so that a load balancer never exposes it. Unready pods need looking at most.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kv-coordinator.name" . }}-admin
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "kv-coordinator.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kv-coordinator.selector" (list . "front-end") | nindent 4 }}
  ports:
    - {name: admin, port: 8081, targetPort: admin}
---
# Gives each conductor a name. Front ends judge their health themselves.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kv-coordinator.name" . }}-conductor
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kv-coordinator.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kv-coordinator.selector" (list . "conductor") | nindent 4 }}
  ports:
    - {name: conductor, port: 13333, targetPort: conductor}
