#!/usr/bin/env bash
# Run the kernel tests and the thread scenarios on Windows' own Python, under Wine on x86-64 Linux. CI does not.
# It needs micromamba, pip, and Debian's wine and wine64. Arguments go to pytest. WINDOWS_HOME keeps what it installs.
set -euo pipefail
cd "$(dirname "$0")/.."

home=${WINDOWS_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/nonlin-windows}
if [[ ! -e $home/installed ]]; then
    micromamba create --quiet --yes --prefix "$home/python" --platform win-64 --channel conda-forge python=3.12
    rm "$home/python/DLLs/_wmi.pyd" # Wine 8 lacks a function that it calls, and Python can do without it
    "${PYTHON:-python3}" -m pip install --quiet --no-warn-conflicts --target "$home/python/Lib/site-packages" --upgrade \
        --platform win_amd64 --python-version 3.12 --only-binary :all: \
        numpy llvmlite threadpoolctl ml_dtypes colorama gmpy2 hypothesis mpmath psutil pytest scipy
    touch "$home/installed"
fi

# Microsoft's C library comes with this Python. Use it, and not Wine's.
export WINEPREFIX=$home/wine WINEDEBUG=-all WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml,winedbg.exe=" PYTHONPATH=src PYTHONUTF8=1
(($#)) || set -- tests/kernels tests/core/test_{load,float_modes}.py --ignore tests/kernels/test_guard_pages.py \
    -k 'not (fork or interrupt or recycled or flushes)' # these need POSIX or PyTorch
# Wine gives Python no usable handle for a terminal or a file, so all three streams are pipes.
true | wine "$home/python/python.exe" -m pytest -q -p no:cacheprovider "$@" 2>&1 | cat
