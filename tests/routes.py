"""Send CPU tensors down the route of another device."""

from nonlin.frontends.pytorch import devices
from nonlin.frontends.pytorch.launch import Launch


def route_as_a_device(monkeypatch, *, has_kernels):
    """Gives the list to which each launched program is added."""
    launched = []

    def run_into(self, operands, outputs):
        launched.append(self.program)
        devices.filler(self.program, self.form, operands, self.results)(operands, outputs)
        return b""

    def run(self, operands):
        run_into(self, operands, outputs := self.results.allocate(operands))
        return tuple(outputs)

    monkeypatch.setattr(devices, "runs_kernels", lambda device: has_kernels)
    monkeypatch.setattr(Launch, "run_into", run_into)
    monkeypatch.setattr(Launch, "run", run)
    return launched
