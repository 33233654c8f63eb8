#!/bin/sh
# Installs an S3 server for the tests into the environment $1.
set -eu
. "$(dirname "$0")/common.sh"
venv=$(cd "$1" && pwd)

if has minio || [ -x "$venv/minio/bin/minio" ] || conda_install "$venv/minio" minio-server; then
  exit
fi
if [ -n "${CI:-}" ]; then
  echo "CI needs a real S3 server: put minio or micromamba on the PATH." >&2
  exit 1
fi
echo "MinIO cannot be had here, so the tests will use moto's imitation of S3." >&2
"$venv/bin/python" -m pip install --quiet 'moto[server]'
