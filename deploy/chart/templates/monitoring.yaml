{{- $release := include "surecall.labels" (list . "") }}
{{- $labels := merge (fromYaml $release) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- $release | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      authorization:
        credentials: {{ include "surecall.secretReference" (list . "metrics") }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ merge $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  surecall.json: {{ .Files.Get "dashboards/surecall.json" | toJson }}
{{- end }}
