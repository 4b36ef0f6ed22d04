# Needs the Prometheus Operator. Without it, the spec of rules.yaml is a plain rule file.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - pod-monitor.yaml
  - rules.yaml
