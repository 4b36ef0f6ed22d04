# Egress is limited by port alone. Add a `to` to each rule once you know the addresses.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - policies.yaml
