#!/bin/sh
# Installs nginx for the tests into the environment $1. Debian's package would start a service.
set -eu
. "$(dirname "$0")/common.sh"
venv=$(cd "$1" && pwd)

if has nginx || [ -x "$venv/nginx/sbin/nginx" ] || conda_install "$venv/nginx" nginx; then
  exit
fi
if [ -n "${CI:-}" ]; then
  echo "CI needs nginx: put it or micromamba on the PATH." >&2
  exit 1
fi
echo "nginx cannot be had here, so the tests behind a load balancer will be skipped." >&2
