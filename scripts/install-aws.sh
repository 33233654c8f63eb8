#!/bin/sh
# Installs the AWS command for the backup page's test. It pins botocore, so it gets its own
# environment inside $1.
set -eu
venv=$(cd "$1" && pwd)

[ -x "$venv/aws/bin/aws" ] || aws --version >/dev/null 2>&1 || {
  "$venv/bin/python" -m venv "$venv/aws"
  "$venv/aws/bin/pip" install --quiet --disable-pip-version-check awscli==1.45.11
}
