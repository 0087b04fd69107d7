"""Check all 2³² float32 inputs of each elementwise function and its derivative, against our float64 kernels.

It sweeps the instruction set that NONLIN_ISA selects, and records each worst input in tests/kernels/worst_inputs.json,
where the tests check it against mpmath and tools/accuracy_table.py finds it.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from rich.progress import Progress

import nonlin as nl
from nonlin.accuracy.bounds import swept_ulps
from nonlin.accuracy.sweep import SWEEP_INPUTS, sweep
from nonlin.runtime.cpu.jit import instruction_set

RECORD = Path(__file__).parents[1] / "tests/kernels/worst_inputs.json"
# prelu is leaky_relu with no default slope.
ELEMENTWISE = [name for name in nl.names() if type(nl.get(name)) is nl.Activation and name != "prelu"]


def record(name: str, worst_inputs: list[float]) -> None:
    known = json.loads(RECORD.read_text())
    known.setdefault(name, {})[instruction_set().name] = worst_inputs
    lines = (f"  {json.dumps(key)}: {json.dumps(known[key], sort_keys=True)}" for key in sorted(known))
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=ELEMENTWISE)
    names, failures = parser.parse_args().names, 0
    with Progress(transient=True) as progress:
        task = progress.add_task(instruction_set().name, total=2 * SWEEP_INPUTS * len(names))
        for name in names:
            start = time.perf_counter()
            both = [sweep(nl.get(name), order, progress=lambda done: progress.advance(task, done)) for order in (0, 1)]
            if instruction_set().fused:
                both[0] = both[0]._replace(bound=swept_ulps(nl.get(name).definition))
            found = (f"{worst.ulps:.2f} of {worst.bound:g} ULP at {worst.at[0]:.9g}" for worst in both)
            print(f"{name}: value {next(found)}; derivative {next(found)}; {time.perf_counter() - start:.0f} s")
            failures += sum(not worst.passes for worst in both)
            record(name, [worst.at[0] for worst in both])
    print(f"{instruction_set().name}: {2 * len(names) - failures} of {2 * len(names)} within their bounds")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
