# Sourced by the set-up scripts.

has() { command -v "$1" >/dev/null 2>&1; }

apt_install() {
  has apt-get || return 1
  sudo=""
  if [ "$(id -u)" != 0 ]; then
    has sudo || return 1
    sudo=sudo
  fi
  echo "Installing $* with apt." >&2
  $sudo apt-get update -qq && $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@"
}

# conda_install FOLDER PACKAGE
conda_install() {
  for tool in micromamba mamba conda; do
    if has "$tool"; then
      echo "Installing $2 from conda-forge into $1." >&2
      "$tool" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "$2"
      return
    fi
  done
  return 1
}
