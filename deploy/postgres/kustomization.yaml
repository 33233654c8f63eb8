# For the migration job in ../kubernetes. Kustomize reads no file outside a kustomization's folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: orchestrator-grants
    files: [grants.sql]
