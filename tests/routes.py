"""Send CPU tensors down the route of another device."""

from nonlin.frontends.pytorch import devices, launch, threads


def route_as_a_device(monkeypatch, *, has_kernels):
    """Gives the list to which each launched program is added."""
    launched, filler, team_size = [], devices.filler, threads.team_size

    def noting_filler(program, *how):
        fill = filler(program, *how)
        return lambda operands, outputs: (launched.append(program), fill(operands, outputs))

    monkeypatch.setattr(devices, "runs_kernels", lambda device: has_kernels)
    monkeypatch.setattr(devices, "filler", noting_filler)
    monkeypatch.setattr(launch, "runs_plans", lambda device: False)
    monkeypatch.setattr(threads, "team_size", lambda: team_size())  # what was learned for another team is not used
    return launched
