#!/usr/bin/env bash
# Build the kit from nothing in one of the ways that people get it, and run the lessons there.
# usage, from the root of a checkout: tools/environments.sh install|conda|binder|releases
set -euo pipefail
PYTHON=${PYTHON:-python3}
CONDA=${CONDA:-micromamba}
root=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

nbval() { # PYTHON FOLDER
  "$1" -m pytest -q --nbval "$2"
}

install() {
  "$PYTHON" -m venv "$work/venv"
  local bin=$work/venv/bin torch_args
  read -ra torch_args <<<"${TORCH_PIP_ARGS:-}"
  "$bin/pip" install -q -c constraints.txt ${torch_args[@]+"${torch_args[@]}"} torch
  "$bin/pip" wheel -q --no-deps -w "$work" .
  cd "$work"
  for package in "$work"/gradclinic-*.whl "git+file://$root"; do
    "$bin/pip" install -q -c "$root/constraints.txt" "$package" nbval
    "$bin/gradclinic" doctor
    "$bin/gradclinic" lab lessons --no-launch
    nbval "$bin/python" lessons
    "$bin/pip" uninstall -q -y gradclinic
    rm -r lessons
  done
}

conda() {
  "$CONDA" env create -q -y -p "$work/env" -f environment.yml
  "$work/env/bin/gradclinic" doctor
  nbval "$work/env/bin/python" notebooks
}

binder() {
  git clone -q . "$work/repository"
  cd "$work/repository"
  "$CONDA" env create -q -y -p "$work/env" -f binder/environment.yml
  export PATH=$work/env/bin:$PATH JUPYTER_DATA_DIR=$work/jupyter
  binder/postBuild
  python benchmarks/one_core.py
}

releases() {
  local pair
  for pair in ${RELEASES:-3.12/2.8.0 3.12/2.13.0 3.13/2.14.1}; do
    "$CONDA" create -q -y -p "$work/env" -c conda-forge "python=${pair%/*}" "pytorch-cpu=${pair#*/}" pip
    "$work/env/bin/pip" install -q -e '.[test]'
    "$work/env/bin/python" -m pytest -q -n 2 --dist loadfile -m "not browser and not pinned"
    "$work/env/bin/python" tools/still_true.py notebooks/*.ipynb
    rm -r "$work/env"
  done
}

case ${1:-} in
  install | conda | binder | releases) "$1" ;;
  *) sed -n '2,3s/^# //p' "$0" >&2; exit 2 ;;
esac
