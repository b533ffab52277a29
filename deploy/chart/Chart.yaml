apiVersion: v2
name: surecall
description: A self-hosted inference server whose tool calls are always valid
version: 0.1.0
appVersion: 0.1.0
# Pods drain with the kubelet's own preStop sleep.
kubeVersion: ">=1.30.0-0"
