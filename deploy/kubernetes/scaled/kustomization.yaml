# The base, with its workers scaled by KEDA.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: orchestrator
resources: [../base, keda.yaml]
