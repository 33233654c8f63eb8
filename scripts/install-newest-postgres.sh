#!/bin/sh
# Installs the newest PostgreSQL that is supported into $1/postgresql-newest, for the tests.
set -eu
. "$(dirname "$0")/common.sh"
folder=$(cd "$1" && pwd)/postgresql-newest

if [ -x "$folder/bin/initdb" ] || conda_install "$folder" postgresql=18; then
  exit
fi
echo "PostgreSQL 18 comes from conda-forge: put micromamba on the PATH." >&2
exit 1
