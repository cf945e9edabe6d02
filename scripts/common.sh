# Sourced by the other scripts: where things live, and how system packages get installed.
# shellcheck shell=bash
set -euo pipefail
((BASH_VERSINFO[0] > 3)) || set +u # macOS has bash 3, to which an empty array is unset

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Outside the checkout, so that a second clone starts warm.
CACHE=${WKVLAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/wkvlab}
JOBS=${JOBS:-$(getconf _NPROCESSORS_ONLN)}
cd "$ROOT"

fail() {
  echo "error: $*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

can_use_apt() { have apt-get && { ((EUID == 0)) || have sudo; }; }

apt_install() {
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  ((EUID == 0)) || as_root=(sudo "${as_root[@]}")
  echo "Installing $*" >&2
  # One unreachable source fails the update, and need not matter to these packages.
  "${as_root[@]}" apt-get update -qq >&2 || true
  "${as_root[@]}" apt-get install -qq --no-install-recommends "$@" >&2
}

is_macos() { [[ $(uname -s) == Darwin ]]; }

# Homebrew's name for a Debian package.
formula() {
  case $1 in
    ninja-build) echo ninja ;;
    python3-*) echo python ;;
    libgtest-dev) echo googletest ;;
    *) echo "$1" ;;
  esac
}

# Installs the named Debian packages, or stops with their names.
require_packages() {
  (($# > 0)) || return 0
  if is_macos; then
    [[ $1 != g++ ]] || fail "install Apple's compiler, then try again: xcode-select --install"
    fail "install these, then try again: brew install $(for name; do formula "$name"; done | uniq | xargs)"
  fi
  can_use_apt && apt_install "$@" && return
  fail "install these packages (as Debian names them), then try again: $*"
}

# Prints a folder of the cache that holds these packages of conda-forge. Options may come first.
conda_prefix() {
  local prefix
  prefix=$CACHE/conda/$(tr -cs 'a-z0-9.\n' - <<<"$*" | sed 's/^-//')
  mkdir -p "$CACHE/conda"
  (
    flock 9
    [[ ! -e $prefix/complete ]] || exit 0
    have micromamba || fail "install micromamba, to fetch from conda-forge: $*"
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "$@" >&2 &&
      touch "$prefix/complete"
  ) 9>"$CACHE/conda/lock" && echo "$prefix"
}

# uv does not read pip's settings, so a mirror named there is passed on.
share_pips_index() {
  local index
  index=${PIP_INDEX_URL:-$(.venv/bin/python -m pip config get global.index-url 2>/dev/null || true)}
  [[ -z $index ]] || export UV_DEFAULT_INDEX=${UV_DEFAULT_INDEX:-$index}
}

# Configures and builds a tree for .venv's Python. All trees lie at one depth and get the same
# flags, so that ccache compiles what they share only once.
#   build_tree FOLDER [CMake options]
build_tree() {
  mkdir -p "$1"
  cmake -S . -B "$1" -G Ninja -DCMAKE_BUILD_TYPE=Release -DWKVLAB_PYTHON=ON \
    -DPython_EXECUTABLE="$ROOT/.venv/bin/python" \
    -Dpybind11_DIR="$(.venv/bin/python -m pybind11 --cmakedir)" "${@:2}" >"$1/configure.log"
  grep -h 'CPU alone\|GPU back end\|Building without' "$1/configure.log"
  cmake --build "$1" --parallel "$JOBS"
}

# Lays out an importable package in TREE/site.
lay_out_package() {
  rm -rf "$1/site"
  mkdir "$1/site"
  tar -C python --exclude=__pycache__ --exclude='*.so' -c wkvlab | tar -C "$1/site" -x
  cmake --install "$1" --component python --prefix "$1/site" >/dev/null
}

# Does that, and checks that the package holds that back end.
#   stage_package TREE BACKEND
stage_package() {
  lay_out_package "$1"
  # Without -S, the checkout's editable install would be found first.
  PYTHONPATH=$1/site:$(echo .venv/lib/python*/site-packages) .venv/bin/python -S -m wkvlab info |
    tee "$1/info.txt"
  grep -qE "^gpu back end +$2" "$1/info.txt" || fail "the module in $1 has no $2 back end"
}
