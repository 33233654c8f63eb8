# The scaled system, and workers that run the provider `gpu` on NVIDIA GPUs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: orchestrator
resources: [../scaled, worker.yaml, keda.yaml]
images:
  - { name: orchestrator-local, newName: your-registry/orchestrator-local, newTag: 0.1.0 }
configMapGenerator:
  - name: orchestrator-routes
    namespace: orchestrator
    behavior: replace
    files: [routes.toml]
