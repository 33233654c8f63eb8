#!/bin/sh
# Makes the bucket, and a user who has only the policy in the file $1. It is safe to run again.
set -eu
mc alias set store "$S3_URL" "$S3_ROOT_USER" "$S3_ROOT_PASSWORD"
mc mb --ignore-existing store/orchestrator
mc admin policy create store orchestrator "$1"
mc admin user add store orchestrator "$S3_PASSWORD"
mc admin policy attach store orchestrator --user orchestrator
