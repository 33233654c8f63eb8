#!/bin/sh
# Installs the newest PostgreSQL that is supported into $1/postgresql-newest, for the tests.
set -eu
. "$(dirname "$0")/common.sh"
folder=$(cd "$1" && pwd)/postgresql-newest

install() {
  if [ "$(id -u)" != 0 ]; then
    conda_install "$folder" postgresql=18
    return
  fi
  # Under root the server runs as another user, who may not be able to read the environment.
  shared=/opt/orchestrator-postgresql-18
  { [ -x "$shared/bin/initdb" ] || conda_install "$shared" postgresql=18; } &&
    ln -sfn "$shared" "$folder"
}

if [ -x "$folder/bin/initdb" ] || install; then
  exit
fi
echo "PostgreSQL 18 comes from conda-forge: put micromamba on the PATH." >&2
exit 1
