"""Send CPU tensors down the route of another device. No other test helper knows how the front end picks a route."""

from nonlin.frontends.pytorch import devices, launch, threads


def forget_cached_launches(monkeypatch):
    """What was cached for another function of this name is not used."""
    monkeypatch.setattr(threads, "team_size", lambda count=threads.team_size: count())


def send_to_the_device_route(monkeypatch, *, has_kernels):
    monkeypatch.setattr(devices, "runs_kernels", lambda device: has_kernels)
    monkeypatch.setattr(launch, "runs_plans", lambda device: False)
    forget_cached_launches(monkeypatch)


def route_as_a_device(monkeypatch, *, has_kernels):
    """Return the list to which each launched program is added."""
    launched, filler = [], devices.filler

    def noting_filler(program, *how):
        fill = filler(program, *how)
        return lambda operands, outputs: (launched.append(program), fill(operands, outputs))

    monkeypatch.setattr(devices, "filler", noting_filler)
    send_to_the_device_route(monkeypatch, has_kernels=has_kernels)
    return launched
