# Workers and `serve`, on your own PostgreSQL and bucket. docs/deploying.md lists the secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: orchestrator
resources: [../../postgres, migrate.yaml, worker.yaml, serve.yaml]
images:
  - { name: orchestrator, newName: your-registry/orchestrator, newTag: 0.1.0 }
configMapGenerator:
  - name: orchestrator-settings
    literals:
      - ORCHESTRATOR_STORAGE_URL=s3://orchestrator/generations
      - AWS_DEFAULT_REGION=us-east-1
  - name: orchestrator-routes
    files: [routes.toml]
