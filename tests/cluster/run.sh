#!/usr/bin/env bash
# run.sh [pytest arguments]: runs the cluster tests on a Kubernetes of their own, then removes it.
#
# Needs root, Debian or Ubuntu with cgroups v1, micromamba, and the project's .venv. Without
# arguments it runs what CI runs; `run.sh -m long` runs the rest. `run.sh --prepare` only installs.
set -euo pipefail

HERE=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
ROOT=$(realpath "$HERE/../..")
PYTHON=$ROOT/.venv/bin/python
CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/outlast
TOOLS=$CACHE/cluster-tools
SOURCES=(cli crds observability operator workloads)
APT_PACKAGES=(containerd runc containernetworking-plugins catatonit iproute2 nftables iptables
    procps jq openssl buildah debootstrap)
CONDA_PACKAGES=(kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 kubernetes-helm
    etcd coredns minio-server)

die() { echo "run.sh: $*" >&2; exit 1; }

install_programs() {
    local package missing=()
    for package in "${APT_PACKAGES[@]}"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            type -P "$package" >/dev/null || missing+=("$package")
    done
    if ((${#missing[@]})); then
        apt-get update -qq || true # a broken third-party source must not stop the install
        DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}"
    fi
    if [[ $(cat "$TOOLS/installed" 2>/dev/null) != "${CONDA_PACKAGES[*]}" ]]; then
        type -P micromamba >/dev/null || die "install micromamba, which fetches Kubernetes"
        rm -rf "$TOOLS"
        micromamba create -qy -p "$TOOLS" --override-channels -c conda-forge "${CONDA_PACKAGES[@]}"
        echo "${CONDA_PACKAGES[*]}" >"$TOOLS/installed"
    fi
}

mounts() {
    local source
    echo "/opt/python=$("$PYTHON" -c 'import sys; print(sys.base_prefix)')"
    echo "/opt/venv/lib=$(realpath "$ROOT/.venv/lib")"
    for source in "${SOURCES[@]}"; do echo "/opt/source/$source=$ROOT/$source"; done
}

((EUID == 0)) || die "the test cluster needs root"
[[ -x $PYTHON ]] || die "there is no .venv; run make test-cluster"
cd "$ROOT"
install_programs
pytest=("$PYTHON" -m pytest -o testpaths=tests/cluster -m "not long" --durations=20 "$@")
archives=$("$HERE/images.sh" dev)
[[ ${1:-} != --prepare ]] || exit 0
# The real images are built now, if a test needs them: no package can be had inside the cluster.
if [[ $("${pytest[@]}" --collect-only --verbosity=-1 2>&1) == *"[built]"* ]]; then
    archives+=$'\n'$("$HERE/images.sh" built)
fi
mapfile -t archives <<<"$archives"
# Pods cannot write bytecode, and without it each process compiles torch and Ray again. A few
# packages ship files that are not valid Python.
"$PYTHON" -m compileall -qq -j0 .venv/lib/ "${SOURCES[@]}" 2>/dev/null || true

scratch=$(mktemp -d /tmp/outlast-cluster.XXXXXX)
export CLUSTER_STATE=$scratch/state PATH=$ROOT/.venv/bin:$TOOLS/bin:$PATH
trap '"$HERE/cluster.sh" down && rm -rf "$scratch"' EXIT
trap 'exit 130' INT TERM
CLUSTER_MOUNTS=$(mounts) CLUSTER_GPUS=2 CLUSTER_NODE_GRACE=10 "$HERE/cluster.sh" up 3
"$HERE/cluster.sh" load "${archives[@]}"
# In the background, so that a signal reaches the trap at once.
"$HERE/cluster.sh" exec "${pytest[@]}" &
wait $!
