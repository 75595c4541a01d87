#!/bin/sh
# Builds the simulated CUDA device, once for each version of its source and of torch.
set -eu
source=tests/rig/simulated_cuda
library=$(PYTHONPATH=tests .venv/bin/python -c 'from rig.simulated_cuda import library; print(library())')
[ -e "$library" ] && exit 0
command -v g++ >/dev/null || bash scripts/install/debian.sh g++
torch=$(.venv/bin/python -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
mkdir -p "$(dirname "$library")"
g++ -std=c++20 -O0 -w -shared -fPIC "$source/device.cpp" -I"$torch/include" -L"$torch/lib" -lc10 -ltorch_cpu \
    -o "$library.$$"
mv "$library.$$" "$library"
