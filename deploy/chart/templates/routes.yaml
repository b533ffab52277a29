{{- $name := print .Release.Name "-front" }}
{{- $labels := include "surecall.labels" (list . "front") }}
{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ toJson . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - {hosts: [{{ toJson .host }}], secretName: {{ toJson .tlsSecret }}}
  {{- end }}
  rules:
    - host: {{ required "An Ingress needs ingress.host." .host | toJson }}
      http:
        paths:
          {{- range $.Values.publicPaths }}
          - path: {{ toJson . }}
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: http}}
          {{- end }}
{{- end }}
{{- end }}
{{- with .Values.httpRoute }}
{{- if .enabled }}
{{- if not .parentRefs }}{{ fail "An HTTPRoute needs a Gateway in httpRoute.parentRefs." }}{{ end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  hostnames: {{ toJson .hostnames }}
  rules:
    - matches:
        {{- range $.Values.publicPaths }}
        - path: {type: PathPrefix, value: {{ toJson . }}}
        {{- end }}
      backendRefs:
        - {name: {{ $name }}, port: 8000}
      # A gateway's default timeout would truncate long responses.
      timeouts: {request: 0s}
{{- end }}
{{- end }}
