{{/* Seconds that a stopping pod keeps serving, until endpoints and DNS have dropped it. */}}
{{- define "surecall.lingerSeconds" }}15{{ end }}

{{/* Labels that never change, so they also serve as selectors. Takes (list $ COMPONENT [MODEL_NAME]). */}}
{{- define "surecall.labels" -}}
app.kubernetes.io/name: surecall
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with index . 1 }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- range slice . 2 }}
surecall/model: {{ quote . }}
{{- end }}
{{- end }}

{{/* A value as a container's argument or variable, where Kubernetes would expand $(NAME). */}}
{{- define "surecall.literal" }}{{ replace "$" "$$" . | toJson }}{{ end }}

{{/* The pod's fields that frontends and workers share. Takes (list $ SETTINGS). */}}
{{- define "surecall.pod" -}}
{{- $values := (first .).Values }}
{{- $settings := last . -}}
automountServiceAccountToken: false
# A Service named surecall would otherwise set SURECALL_PORT, and one named vllm VLLM_PORT.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add (include "surecall.lingerSeconds" .) $settings.drainSeconds 15 }}
securityContext: {{ toJson $values.podSecurityContext }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ toJson . }}
  {{- end }}
{{- end }}
{{- range $field, $value := $settings.podSpec }}
{{ $field }}: {{ toJson $value }}
{{- end }}
{{- end }}

{{/* Takes (list $ REPOSITORY). */}}
{{- define "surecall.container" -}}
{{- $root := first . }}
{{- $image := $root.Values.image }}
{{- $repository := list (trimSuffix "/" $image.registry) (last .) | compact | join "/" -}}
image: {{ printf "%s:%s" $repository ($image.tag | default $root.Chart.AppVersion) | toJson }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext: {{ toJson $root.Values.securityContext }}
{{- end }}

{{/* The operator's secret, or else the generated one, as JSON. Takes (list $ PURPOSE). */}}
{{- define "surecall.secretReference" -}}
{{- $generated := dict "name" (print (first .).Release.Name "-" (last .)) "key" "secret" }}
{{- get (first .).Values.secrets (last .) | default $generated | toJson }}
{{- end }}

{{/* Variables read from Secrets, of those that are set. Takes (dict VARIABLE REFERENCE ...). */}}
{{- define "surecall.secretEnv" -}}
{{- range $variable, $reference := . }}
{{- with $reference }}
- name: {{ $variable }}
  valueFrom:
    secretKeyRef: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ SETTINGS). */}}
{{- define "surecall.env" -}}
{{- $root := first . }}
{{- $secrets := $root.Values.secrets }}
{{- $worker := include "surecall.secretReference" (list $root "worker") | fromJson }}
{{- $plain := dict "HOME" "/cache" "HF_HUB_OFFLINE" (ternary "1" "0" $root.Values.offline) }}
{{- include "surecall.secretEnv" (dict "SURECALL_WORKER_SECRET" $worker "HF_TOKEN" $secrets.hub) | trim }}
{{- range $variable, $value := mergeOverwrite $plain (last .).env }}
- name: {{ toJson $variable }}
  value: {{ include "surecall.literal" $value }}
{{- end }}
{{- end }}

{{- define "surecall.mounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: cache, mountPath: /cache}
{{- if .Values.weights }}
- {name: weights, mountPath: /models, readOnly: true}
{{- end }}
{{- end }}

{{- define "surecall.volumes" -}}
- {name: tmp, emptyDir: {}}
{{- with deepCopy .Values.weights }}
{{- /* The kubelet would change the group of every file in a writable claim to fsGroup. */}}
{{- with .persistentVolumeClaim }}{{ $_ := set . "readOnly" true }}{{ end }}
- {{ set . "name" "weights" | toJson }}
{{- end }}
{{- end }}

{{/* Takes (dict "ready" PATH "startupSeconds" N). */}}
{{- define "surecall.probes" -}}
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: {{ div (add .startupSeconds 4) 5 }}
livenessProbe:
  httpGet: {path: /health, port: http}
  timeoutSeconds: 10
  failureThreshold: 6
readinessProbe:
  httpGet: {path: {{ .ready }}, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
lifecycle:
  preStop:
    sleep: {seconds: {{ include "surecall.lingerSeconds" . }}}
{{- end }}

{{/* Takes (list SIZE STORAGE_CLASS). */}}
{{- define "surecall.claim" -}}
accessModes: [ReadWriteOnce]
resources:
  requests: {storage: {{ first . | toJson }}}
{{- with last . }}
storageClassName: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes (list NAME LABELS). */}}
{{- define "surecall.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ first . }}
  labels: {{- last . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- last . | nindent 6 }}
{{- end }}
