apiVersion: v2
name: saltgate
description: A multi-tenant LLM gateway with its own inference engine and billing
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
