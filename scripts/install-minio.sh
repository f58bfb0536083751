#!/usr/bin/env bash
# install-minio.sh VENV: puts the S3 server that the tests use in VENV/minio, unless one is on PATH.
set -euo pipefail
prefix=$(realpath "${1:?usage: install-minio.sh VENV}")/minio
if command -v minio >/dev/null || [[ -x $prefix/bin/minio ]]; then exit 0; fi
for client in micromamba mamba conda; do
    if command -v "$client" >/dev/null; then
        exec "$client" create -q -y -p "$prefix" --override-channels -c conda-forge minio-server
    fi
done
echo "No MinIO, and no micromamba or conda to install it: the S3 tests will be skipped." >&2
