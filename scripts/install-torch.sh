#!/usr/bin/env bash
# install-torch.sh VENV: installs the tested torch, and where there is no GPU, its CPU build.
# On Linux the default build brings several gigabytes of CUDA libraries.
set -euo pipefail
bin=${1:?usage: install-torch.sh VENV}/bin
torch=torch==2.13.0

if [[ $(uname) == Linux ]] && ! nvidia-smi -L &>/dev/null; then
    # First from wherever pip is set up to look, then from PyTorch's own index, which uv knows.
    "$bin/pip" install --quiet "$torch+cpu" 2>/dev/null && exit
    "$bin/pip" install --quiet uv
    "$bin/uv" pip install --python "$bin/python" --torch-backend cpu --compile-bytecode "$torch" && exit
    echo "No CPU build of torch is to be had; installing the default build." >&2
fi
"$bin/pip" install --quiet "$torch"
