# The whole system on one machine: see docs/deploying.md. Every port is on loopback only.
name: orchestrator

x-postgres-image: &postgres-image postgres:18
# A fork of MinIO, which has withdrawn its own images. It includes `mc`.
x-s3-image: &s3-image pgsty/silo:RELEASE.2026-09-03T13-18-01Z

x-orchestrator: &orchestrator
  build: { context: ../.., dockerfile: deploy/Dockerfile }
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-as-owner: &as-owner
  ORCHESTRATOR_DATABASE_URL: postgresql://orchestrator_owner@postgres:5432/orchestrator
  ORCHESTRATOR_STORAGE_URL: &storage-url s3://orchestrator/generations
  PGPASSWORD: &owner-password ${OWNER_PASSWORD:?run make-passwords.sh}

x-daemon: &daemon
  <<: *orchestrator
  restart: unless-stopped
  environment:
    ORCHESTRATOR_DATABASE_URL: postgresql://orchestrator_worker@postgres:5432/orchestrator
    ORCHESTRATOR_STORAGE_URL: *storage-url
    PGPASSWORD: &worker-password ${WORKER_PASSWORD:?run make-passwords.sh}
    AWS_ENDPOINT_URL: &s3-url http://s3:9000
    AWS_DEFAULT_REGION: us-east-1
    AWS_ACCESS_KEY_ID: orchestrator
    AWS_SECRET_ACCESS_KEY: &s3-password ${S3_PASSWORD:?run make-passwords.sh}
  # Images wait here when memory is short, so it is a volume on disk and no tmpfs.
  volumes: [/tmp]
  depends_on:
    bucket: { condition: service_completed_successfully }
    routes: { condition: service_completed_successfully }

services:
  postgres:
    image: *postgres-image
    restart: unless-stopped
    environment:
      POSTGRES_DB: orchestrator
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make-passwords.sh}
      OWNER_PASSWORD: *owner-password
      WORKER_PASSWORD: *worker-password
      BACKEND_PASSWORD: ${BACKEND_PASSWORD:?run make-passwords.sh}
    ports: ["127.0.0.1:${POSTGRES_PORT:-5432}:5432"]
    shm_size: 256m
    volumes:
      - postgres:/var/lib/postgresql
      - ../postgres/roles.sql:/docker-entrypoint-initdb.d/1-roles.sql:ro
      - ./passwords.sql:/docker-entrypoint-initdb.d/2-passwords.sql:ro
    healthcheck:
      # Over TCP, since the socket already answers while those two files run.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 5s
      start_period: 60s

  s3:
    image: *s3-image
    restart: unless-stopped
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: &s3-root-user admin
      MINIO_ROOT_PASSWORD: &s3-root-password ${S3_ROOT_PASSWORD:?run make-passwords.sh}
      MINIO_BROWSER: "off"
    ports: ["127.0.0.1:${S3_PORT:-9000}:9000"]
    volumes: ["s3:/data"]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 5s
      start_period: 60s

  bucket:
    image: *s3-image
    entrypoint: [sh, /bucket.sh, /policy.json]
    environment:
      S3_URL: *s3-url
      S3_ROOT_USER: *s3-root-user
      S3_ROOT_PASSWORD: *s3-root-password
      S3_PASSWORD: *s3-password
    volumes: ["./bucket.sh:/bucket.sh:ro", "../s3/policy.json:/policy.json:ro"]
    depends_on:
      s3: { condition: service_healthy }

  migrate:
    <<: *orchestrator
    command: [migrate]
    environment: *as-owner
    depends_on:
      postgres: { condition: service_healthy }

  grants:
    image: *postgres-image
    entrypoint: [psql, --set=ON_ERROR_STOP=1, --file, /grants.sql]
    command: ["postgresql://orchestrator_owner@postgres:5432/orchestrator"]
    environment: { PGPASSWORD: *owner-password }
    volumes: ["../postgres/grants.sql:/grants.sql:ro"]
    depends_on:
      migrate: { condition: service_completed_successfully }

  routes:
    <<: *orchestrator
    command: [apply, /routes.toml]
    environment: *as-owner
    volumes: ["./routes.toml:/routes.toml:ro"]
    depends_on:
      grants: { condition: service_completed_successfully }

  worker:
    <<: *daemon
    # --grace is above a provider's default `timeout`, and the stop's last writes take up to 20 s.
    command: [worker, --grace=310, --metrics-host=0.0.0.0, --metrics-port=9100]
    stop_grace_period: 340s
    # Providers' keys and webhooks' secrets. No other service gets them.
    env_file: [{ path: providers.env, required: false }]
    deploy: { replicas: 2 }
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9100/readyz')"]
      interval: 15s
      start_period: 30s

  serve:
    <<: *daemon
    command: [serve, --host=0.0.0.0, --port=8000]
    stop_grace_period: 50s
    ports: ["127.0.0.1:${SERVE_PORT:-8000}:8000"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 15s
      start_period: 30s

volumes:
  postgres:
  s3:
