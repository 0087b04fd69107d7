"""Each C program of the manual builds against the header that its page writes, and prints what the page shows."""

import re
import subprocess
from pathlib import Path

import numpy as np

import nonlin as nl

DOCS = Path(__file__).parents[2] / "docs"


def block(page, language, holding):
    text = (DOCS / page).read_text(encoding="utf-8")
    (code,) = [code for code in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL) if holding in code]
    return code


def run_c_program(page):
    """Return what the page's program prints, and what the page says that it prints."""
    Path("main.c").write_text(block(page, "c", "main"))
    command, shown = block(page, "console", "cc ").removeprefix("$ ").split("\n", 1)
    return subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout, shown


def test_the_tutorial_prints_what_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "tutorial.md"
    exec(block(page, "python", "def snake") + block(page, "python", "snake.h"), {"np": np, "nl": nl})
    printed, shown = run_c_program(page)
    assert printed == shown


def test_the_norm_with_its_weights_agrees_with_numpy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = "export.md", {"np": np, "nl": nl, "Path": Path}
    exec(block(page, "python", "norm.h") + block(page, "python", "weight.inc"), names)
    printed, shown = run_c_program(page)
    assert printed == shown
    np.testing.assert_allclose(np.loadtxt(printed.splitlines()), names["expected"], rtol=0, atol=5e-5)
