import os
import subprocess
import sys
from pathlib import Path


def test_dtensor_ddp_and_fsdp_on_two_gloo_ranks(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    script = Path(__file__).with_name("two_ranks.py")
    subprocess.run([sys.executable, script, tmp_path / "store"], check=True, timeout=240, env=environment)
