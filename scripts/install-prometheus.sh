#!/usr/bin/env bash
# install-prometheus.sh VENV: puts the prometheus and promtool that the tests use in VENV/prometheus.
# conda-forge's build has no promtool, and Debian's cannot discover pods, so each gives one.
set -euo pipefail
prefix=$(realpath "${1:?usage: install-prometheus.sh VENV}")/prometheus
if [[ -x $prefix/bin/promtool ]]; then exit 0; fi
if ! command -v micromamba >/dev/null || ! command -v apt-get >/dev/null; then
    echo "No micromamba or no apt: the Prometheus tests will be skipped." >&2
    exit 0
fi
micromamba create -q -y -p "$prefix" --override-channels -c conda-forge prometheus
# Lists of its own, so that it needs no root and no lock.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
mkdir partial
apt=(apt-get -qq -o "Dir::State::Lists=$scratch" -o "Dir::Cache=$scratch" -o "APT::Sandbox::User=$(id -un)")
"${apt[@]}" update || true # a broken third-party source must not stop the install
# From Debian 13 on, promtool is a package of its own.
"${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus
dpkg -x ./*.deb unpacked
mv unpacked/usr/bin/promtool "$prefix/bin/"
