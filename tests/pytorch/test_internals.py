"""PyTorch's private names stand in one file, each behind a probe, and a failed probe costs only speed."""

import ast
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nonlin
from nonlin.frontends.pytorch import internals

from .failing_probes import CASES

INTERNALS = Path(internals.__file__)
PROBES = [
    node.name
    for node in ast.parse(INTERNALS.read_text()).body
    if isinstance(node, ast.FunctionDef) and "probe" in map(ast.unparse, node.decorator_list)
]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@cache
def private_attributes():
    """Those of the objects that we handle. Our own classes may use such a name on `self`."""
    graph = torch.fx.Graph()
    jagged = torch.nested.nested_tensor([torch.ones(1, 2)], layout=torch.jagged)
    objects = torch.ones(1), jagged, torch.nn.Module(), torch.autograd.Function, graph.placeholder("x")
    operator = torch.ops.aten.relu.default
    return {name for each in (*objects, operator, torch.UntypedStorage(0)) for name in dir(each) if is_private(name)}


def private_names_in(source):
    tree = ast.parse(source)
    from_torch, found = {"torch"}, []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '') or ''}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch":
                    from_torch.add(alias.asname or alias.name)
                    found += filter(is_private, parts)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            root = ast.unparse(node.value).split(".")[0]
            is_torchs = node.attr in private_attributes() and ast.unparse(node.value) not in ("self", "cls")
            if is_torchs or root in from_torch or node.attr.startswith("_dynamo"):
                found.append(node.attr)
        text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
        if text.startswith("torch._") or text in private_attributes():
            found.append(text)
    return found


def test_private_names_stand_only_in_internals():
    found = {
        str(path): names
        for path in Path(nonlin.__file__).parent.rglob("*.py")
        if path != INTERNALS and (names := private_names_in(path.read_text()))
    }
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._C",
        "from torch._C import Size",
        "from torch import _C",
        "torch.compiler._is_exporting_flag",
        "from torch.autograd import forward_ad as ad; ad._current_level",
        "x._base",
        "vars(module)['_parameters']",
        "'torch._dynamo' in sys.modules",
    ],
)
def test_the_rule_finds_a_private_name(source):
    assert private_names_in(source)


@pytest.mark.parametrize("name", PROBES)
def test_every_probe_passes_on_this_pytorch(name):
    if name == "openmp_functions" and sys.platform != "linux":
        pytest.skip("only builds for Linux have GNU OpenMP")
    assert getattr(internals, name)() is not None


def test_a_probe_passes_inside_the_dispatcher():
    class Probing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            for name in ("guard_maker", "storage_offsets", "dlpack_describer", "allocators"):
                getattr(internals, name).__wrapped__()  # it raises if it fails
            return operator(*args, **kwargs)

    with Probing(), torch.inference_mode(), torch.device("meta"):
        assert torch.ones(1).is_meta


def test_every_probe_has_a_case_that_fails_it():
    assert {case.split()[0] for case in CASES} == set(PROBES)


@pytest.mark.linux
@pytest.mark.parametrize(
    "cases",
    [["all", "dlpack_describer version"], pytest.param(list(CASES), marks=pytest.mark.slow)],
    ids=["all", "each"],
)
def test_results_are_right_when_probes_fail(cases):
    subprocess.run([sys.executable, Path(__file__).with_name("failing_probes.py"), *cases], check=True, timeout=900)
