import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIRST_USE = """
import sys, nonlin as nl
assert ".whl" in nl.__file__
print(nl.softmax([100, 1000, -500, 200]))
assert nl.relu([1.0] * 10**5).all()
optional = {"torch", "jax", "dask", "pandas", "ml_dtypes", "scipy", "typer", "rich", "matplotlib", "wgpu", "triton"}
print(sorted(optional & set(sys.modules)))
"""


def test_the_wheel_is_pure_and_works_with_no_compiler_or_optional_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT], check=True, capture_output=True
    )
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert {"nonlin/py.typed", "nonlin/__init__.pyi"} <= set(zipfile.ZipFile(wheel).namelist())
    dependencies = tmp_path / "dependencies"
    dependencies.mkdir()
    for name in ("numpy", "llvmlite", "threadpoolctl", *["proclimits"] * (sys.platform == "linux")):
        for part in importlib.metadata.distribution(name).locate_file("").glob(f"{name}*"):
            (dependencies / part.name).symlink_to(part)
    environment = {"PATH": "", "PYTHONPATH": f"{wheel}:{dependencies}"}
    result = subprocess.run(
        [sys.executable, "-S", "-c", FIRST_USE], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.stdout.splitlines() == ["[0. 1. 0. 0.]", "[]"], result.stderr
