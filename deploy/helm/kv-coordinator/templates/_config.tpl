{{/* The config file: the user's, with the addresses and keys that the rest of the chart relies on. */}}
{{- define "kv-coordinator.config" -}}
{{- if not .Values.config.models -}}
{{- fail "set config.models to at least one model, such as {name: NAME, kubernetes: {selector: app=LABEL}}" -}}
{{- end -}}
{{- $service := printf "%s-conductor" (include "kv-coordinator.name" .) -}}
{{- $urls := list -}}
{{- range until (int .Values.conductor.replicas) -}}
{{- $urls = append $urls (printf "http://%s-%d.%s.%s.svc:13333" $service . $service $.Release.Namespace) -}}
{{- end -}}
{{- $own := dict
  "listen" (dict "host" .Values.bindAddress "port" 8080)
  "admin" (dict "host" .Values.bindAddress "port" 8081 "api_key" "${ADMIN_KEY}")
  "conductor" (dict "urls" $urls "api_key" "${CONDUCTOR_KEY}") -}}
{{- if (.Values.picker).enabled -}}
{{- $_ := set $own "picker" (dict "host" .Values.bindAddress "port" 9002 "health_port" 9003) -}}
{{- else if hasKey .Values.config "picker" -}}
{{- fail "config.picker has no effect without picker.enabled: true" -}}
{{- end -}}
{{- range $section, $keys := $own -}}
{{- range $key, $_ := $keys -}}
{{- if hasKey (get $.Values.config $section | default dict) $key -}}
{{- fail (printf "remove config.%s.%s: the chart sets it" $section $key) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{ mergeOverwrite (deepCopy .Values.config) $own | toYaml }}
{{- end }}
