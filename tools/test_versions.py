"""Run a short suite at both ends of every version range, and the core on free-threaded Python.

`make test-versions` runs this. Each environment lives in .venvs/, and takes its packages from uv's cache, so only the
first run downloads PyTorch. Interpreters come from conda-forge if micromamba is installed, and otherwise from uv.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
HOME = ROOT / ".venvs"

# These need no optional library.
CORE_TESTS = (
    "tests/core/test_fast_path.py",
    "tests/kernels/test_hard_cases.py",
    "tests/kernels/test_layouts.py",
    "tests/versions/test_core.py",
)
THREAD_TESTS = (
    "tests/core/test_load.py::test_scenario[many_threads_compile_and_call]",
    "tests/core/test_load.py::test_scenario[more_threads_than_cores]",
    "tests/core/test_load.py::test_scenario[exit_while_calls_are_running]",
)
# The manual's own examples, the files of earlier releases, and each flow that the manual describes in words.
FLOW_TESTS = (
    "tests/docs/test_examples.py",
    "tests/stored",
    "tests/versions/test_pytorch.py",
    "tests/cli",
    "tests/ecosystem/test_dask.py",
    "tests/ecosystem/test_jax_internals.py",
    "tests/ecosystem/test_jax_rows.py",
    "tests/ecosystem/test_jax_transforms.py::test_sharded_arrays",
    "tests/ecosystem/test_masked.py",
    "tests/ecosystem/test_pandas.py",
    "tests/ecosystem/test_polars.py",
    "tests/ecosystem/test_sharing.py",
    "tests/ecosystem/test_tables.py",
    "tests/ecosystem/test_xarray.py",
)
# Keras cannot be installed on the newest Python, and Flax 0.12.12 fails to import beside JAX 0.12.2.
KERAS_AND_FLAX_TESTS = ("tests/ecosystem/test_keras.py", "tests/ecosystem/test_flax.py")
CUDA_TESTS = ("tests/cuda/test_internals.py", "tests/cuda/test_launcher.py") if sys.platform == "linux" else ()

CORE_PACKAGES = (".[bfloat16]", "gmpy2", "hypothesis", "mpmath", "psutil", "pytest", "pytest-xdist", "scipy")


class Environment(NamedTuple):
    python: str  # a version, with a "t" after it for a free-threaded build
    packages: tuple[str, ...]
    tests: tuple[str, ...]
    uses_floors: bool = False
    without: tuple[str, ...] = ()  # packages that cannot be installed; tests that are named after them are left out


ENVIRONMENTS = {
    "oldest": Environment(
        "3.11", (".[test]",), CORE_TESTS + FLOW_TESTS + KERAS_AND_FLAX_TESTS + CUDA_TESTS, uses_floors=True
    ),
    # Neither ONNX Runtime nor Keras's h5py has a wheel for this Python yet. Numba may hold NumPy back by a release,
    # but the next environment has the newest.
    "newest": Environment("3.15", (".[test]",), CORE_TESTS + FLOW_TESTS + CUDA_TESTS, without=("keras", "onnxruntime")),
    "free-threaded": Environment("3.14t", CORE_PACKAGES, CORE_TESTS + THREAD_TESTS),
    # For Windows on Arm, where llvmlite has a wheel for none of the Pythons above.
    "core": Environment("3.14", CORE_PACKAGES, CORE_TESTS + THREAD_TESTS),
}
DEFAULT = ("oldest", "newest", "free-threaded")


def floors() -> list[str]:
    """Return a pin for each lower bound in pyproject.toml."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    matches = [re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement) for group in groups for requirement in group]
    return [f"{match[1]}=={match[2]}" for match in matches if match]


def uv(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], cwd=ROOT, check=True)


def interpreter(version: str) -> str | Path:
    """Return what uv's --python takes. Given a version, uv finds or downloads it."""
    if not shutil.which("micromamba"):
        return version
    prefix = HOME / f"python-{version}"
    python = prefix / ("python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        is_free_threaded = version.endswith("t")
        build = f"python={version[:-1]}.*=*_cp{version.replace('.', '')}" if is_free_threaded else f"python={version}"
        subprocess.run(["micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", build], check=True)
    return python


def install(name: str, environment: Environment) -> Path:
    """Bring the environment up to date, with this checkout built and installed as a wheel. Return its Python."""
    folder = HOME / name
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        uv("venv", "--clear", "--python", interpreter(environment.python), folder)
    constraints, excluded = folder / "constraints.txt", folder / "excluded.txt"
    constraints.write_text("\n".join(floors() if environment.uses_floors else []))
    excluded.write_text("\n".join(environment.without))
    options = ["--upgrade", "--exact", "--reinstall-package", "nonlin", "-c", constraints, "--excludes", excluded]
    uv("pip", "install", "--python", python, *options, *environment.packages)
    return python


def passes(name: str) -> bool:
    environment = ENVIRONMENTS[name]
    print(f"\n{name}: Python {environment.python}", flush=True)
    python = install(name, environment)
    selection = " and ".join(f"not {package}" for package in environment.without)
    command = [python, "-m", "pytest", "-q", "-n", "2", "--dist", "worksteal", "-k", selection, *environment.tests]
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return subprocess.run(command, cwd=ROOT, env=variables).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=DEFAULT, help=f"some of: {', '.join(ENVIRONMENTS)}")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in ENVIRONMENTS]:
        parser.error(f"there is no environment {unknown[0]!r}: choose from {', '.join(ENVIRONMENTS)}")
    if failed := [name for name in names if not passes(name)]:
        sys.exit(f"Tests failed in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
