#!/usr/bin/env bash
# Builds images for the test cluster with no registry, and prints the paths of their archives.
#
#   images.sh dev    one small image under both names in localhost/dev. It holds no Python
#                    packages: run.sh mounts the interpreter, the virtualenv and the source.
#   images.sh built  the two images of the project's Dockerfile, in localhost/built
set -euo pipefail

ROOT=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
IMAGES=${XDG_CACHE_HOME:-$HOME/.cache}/outlast/images
TAG=$(sed -n 's/^appVersion: "\(.*\)"/\1/p' "$ROOT/helm/outlast/Chart.yaml")
BASE=localhost/base:1

b() { buildah --root "$IMAGES/storage" --runroot "$IMAGES/run" --storage-driver overlay "$@"; }
build() { b bud --isolation chroot --pull-never --build-arg BASE=$BASE "$@" >&2; }

save() { # IMAGE ARCHIVE
    rm -f "$2.part"
    b push -q "$1" "docker-archive:$2.part:$1"
    mv "$2.part" "$2"
}

make_base() {
    local rootfs container
    echo "images: making a Debian base image" >&2
    rootfs=$(mktemp -d "$IMAGES/rootfs.XXXXXX")
    chmod 755 "$rootfs"
    # Debian's own Python brings the system libraries that any other one needs.
    unshare --mount debootstrap --variant=minbase \
        --include=python3,ca-certificates bookworm "$rootfs" >"$IMAGES/debootstrap.log"
    rm -f "$rootfs"/var/cache/apt/archives/*.deb
    container=$(b from scratch)
    b add -q "$container" "$rootfs" / >/dev/null
    b config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    b commit -q --rm "$container" $BASE >/dev/null
    rm -rf --one-file-system "$rootfs"
}

make_dev() {
    local recipe=$ROOT/tests/cluster/dev.Dockerfile python key target image archive
    python=$("$ROOT/.venv/bin/python" -c 'import sys; print("python%d.%d" % sys.version_info[:2])')
    key=$(cat "$recipe" - <<<"$python $TAG" | cksum | cut -d' ' -f1)
    for target in operator train; do
        image=localhost/dev/outlast-$target:$TAG archive=$IMAGES/dev-$target-$key.tar
        if [[ ! -e $archive ]]; then
            rm -f "$IMAGES/dev-$target"-*.tar
            build -q --layers --build-arg PYTHON="$python" -t "$image" -f "$recipe" "${recipe%/*}"
            save "$image" "$archive"
        fi
        echo "$archive"
    done
}

# Like the Dockerfile's default base, it has the project's Python in /usr/local.
make_python_base() {
    local version prefix container
    version=$(<"$ROOT/.python-version")
    b inspect --type image "$BASE-$version" &>/dev/null || {
        prefix=$(mktemp -d "$IMAGES/python.XXXXXX")
        micromamba create -qy -p "$prefix/local" --relocate-prefix /usr/local --always-copy \
            --override-channels -c conda-forge "python=$version" pip >&2
        container=$(b from --pull-never $BASE)
        b add -q "$container" "$prefix/local" /usr/local >/dev/null
        b commit -q --rm "$container" "$BASE-$version" >/dev/null
        rm -rf "$prefix"
    }
    BASE=$BASE-$version
}

# The build finds packages as this machine does, and takes a CPU torch if the virtualenv has one.
make_built() {
    local options=() target image torch
    make_python_base
    torch=$("$ROOT/.venv/bin/python" -c 'from importlib.metadata import version; print(version("torch"))')
    options+=(--build-arg "TORCH=torch==$torch")
    options+=(-v /etc/ssl/certs:/etc/ssl/certs:ro)
    [[ ! -e /etc/pip.conf ]] || options+=(-v /etc/pip.conf:/etc/pip.conf:ro)
    [[ ! -d ${PIP_FIND_LINKS:-} ]] || options+=(-v "$PIP_FIND_LINKS:$PIP_FIND_LINKS:ro")
    options+=(--build-arg "PIP_FIND_LINKS=${PIP_FIND_LINKS:-}")
    options+=(--build-arg "PIP_EXTRA_INDEX_URL=${PIP_EXTRA_INDEX_URL:-}")
    for target in operator train; do
        image=localhost/built/outlast-$target:$TAG
        build --layers "${options[@]}" --target $target -t "$image" "$ROOT"
        save "$image" "$IMAGES/built-$target.tar"
        echo "$IMAGES/built-$target.tar"
    done
    b rmi --prune >/dev/null
}

[[ ${1:-} =~ ^(dev|built)$ ]] || { echo "usage: images.sh dev|built" >&2; exit 2; }
mkdir -p "$IMAGES"
b inspect --type image $BASE &>/dev/null || make_base
"make_$1"
