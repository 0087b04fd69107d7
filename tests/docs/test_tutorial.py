"""The tutorial's C program builds against the header that its Python writes, and prints what the page shows."""

import re
import subprocess
from pathlib import Path

import numpy as np

import nonlin as nl

TEXT = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text(encoding="utf-8")


def block(language, holding):
    (code,) = [code for code in re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL) if holding in code]
    return code


def test_the_c_program_prints_what_the_page_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(block("python", "def snake") + block("python", "snake.h"), {"np": np, "nl": nl})
    Path("main.c").write_text(block("c", "main"))
    command, shown = block("console", "cc ").removeprefix("$ ").split("\n", 1)
    assert subprocess.run(command, shell=True, capture_output=True, text=True, check=True).stdout == shown
