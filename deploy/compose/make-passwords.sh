#!/bin/sh
# Writes random passwords to .env. It never overwrites, since the database keeps its first ones.
set -euC
cd "$(dirname "$0")"
umask 077
for name in POSTGRES OWNER WORKER BACKEND S3_ROOT S3; do
  echo "${name}_PASSWORD=$(od -An -N20 -tx1 /dev/urandom | tr -d ' \n')"
done > .env
