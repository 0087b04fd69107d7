#!/usr/bin/env bash
# Install the Debian or Ubuntu packages that tests/export builds and runs with, if any are missing.
set -euo pipefail

packages=(
    clang g++ libclang-rt-dev                             # compilers, with the sanitizers' libraries
    gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user # AArch64
    gcc-riscv64-linux-gnu libc6-dev-riscv64-cross         # RISC-V
    gcc-arm-none-eabi libnewlib-arm-none-eabi             # Cortex-M
    libvulkan1 mesa-vulkan-drivers                        # WebGPU with no GPU
)
if [[ $(uname) == Darwin ]]; then
    exit 0 # Xcode's command-line tools have the compilers, and Metal serves WebGPU
fi
if [[ -z ${CHROME:-} ]] && ! command -v google-chrome chromium chromium-browser >/dev/null; then
    # Ubuntu's package only installs a snap. Where snaps cannot run, as in a container, install Google Chrome.
    if grep -qi ubuntu /etc/os-release; then packages+=(chromium-browser); else packages+=(chromium); fi
fi
if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get here. The export tests need this system's equivalents of: ${packages[*]}" >&2
    exit 0
fi

missing=()
for package in "${packages[@]}"; do
    [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

as_root=(env DEBIAN_FRONTEND=noninteractive)
((EUID == 0)) || as_root=(sudo "${as_root[@]}")
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get install -qq --yes --no-install-recommends "${missing[@]}"
