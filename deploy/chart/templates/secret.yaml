{{- range $purpose := list "worker" "metrics" }}
{{- if not (get $.Values.secrets $purpose) }}
{{- $name := print $.Release.Name "-" $purpose }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "surecall.labels" (list $ "") | nindent 4 }}
data:
  {{- /* An upgrade keeps the secret, because running pods still use it. */}}
  secret: {{ lookup "v1" "Secret" $.Release.Namespace $name | dig "data" "secret" (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
{{- end }}
