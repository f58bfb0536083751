#!/usr/bin/env bash
# install-torch.sh VENV: installs uv and the tested torch, and where there is no GPU, its CPU build.
# On Linux the default build brings several gigabytes of CUDA libraries.
set -euo pipefail
bin=${1:?usage: install-torch.sh VENV}/bin
install=("$bin/uv" pip install --quiet --python "$bin/python" --compile-bytecode torch==2.16.0)

"$bin/pip" install --quiet uv
if [[ $(uname) == Linux ]] && ! nvidia-smi -L &>/dev/null; then
    "${install[@]}" --torch-backend cpu && exit
    echo "No CPU build of torch is to be had; installing the default build." >&2
fi
"${install[@]}"
