{{- if not .Values.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "kv-coordinator.secret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "kv-coordinator.secret" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "kv-coordinator.labels" . | nindent 4 }}
data:
  ADMIN_KEY: {{ $kept.ADMIN_KEY | default (randAlphaNum 40 | b64enc) | quote }}
  CONDUCTOR_KEY: {{ $kept.CONDUCTOR_KEY | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
