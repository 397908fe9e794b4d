{{- if (.Values.picker).enabled }}
# For an InferencePool's endpointPickerRef. Apart from the inference Service, so that a load balancer never exposes it.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kv-coordinator.name" . }}-picker
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kv-coordinator.labels" . | nindent 4 }}
spec:
  selector: {{- include "kv-coordinator.selector" (list . "front-end") | nindent 4 }}
  ports:
    - {name: grpc-ext-proc, port: 9002, targetPort: picker, appProtocol: http2}
{{- end }}
