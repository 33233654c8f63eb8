#!/bin/sh
# Installs PostgreSQL's programs, unless the orchestrator in the environment $1 finds them.
set -eu
. "$(dirname "$0")/common.sh"
venv=$(cd "$1" && pwd)

found() {
  "$venv/bin/python" -c 'from orchestrator.db.binaries import find_binaries; find_binaries()' \
    2>/dev/null
}
from_conda() { conda_install "$venv/postgresql" 'postgresql>=15' && found; }
from_apt() { apt_install postgresql && found; }
from_brew() { has brew && brew install postgresql@17 && found; }

found && exit
# Under root the server runs as another user, who may not be able to read this folder.
if [ "$(id -u)" = 0 ]; then
  from_apt || from_conda && exit
else
  from_conda || from_brew || from_apt && exit
fi
echo "PostgreSQL 15 or later could not be installed. Install it, and put initdb on the PATH." >&2
exit 1
