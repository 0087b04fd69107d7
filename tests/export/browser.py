"""Headless Chromium on a folder that is served from this machine, driven over its DevTools pipe."""

import base64
import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

_FLAGS = """
--headless --enable-unsafe-webgpu --use-webgpu-adapter=swiftshader --remote-debugging-pipe --window-size=1100,800
--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync
--no-proxy-server
"""
_ONLY_THIS_MACHINE = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_PATIENCE = 240  # seconds, after which a stuck browser is ended and the test fails


def _browser():
    """Chrome comes first, since Ubuntu's Chromium is a snap, which does not start in a container."""
    on_a_mac = [f"/Applications/{name}.app/Contents/MacOS/{name}" for name in ("Google Chrome", "Chromium")]
    names = ["google-chrome", "chromium", "chromium-browser", *on_a_mac]
    if found := next(filter(None, map(shutil.which, [os.environ.get("CHROME", ""), *names])), None):
        return found
    raise FileNotFoundError("install Chrome or Chromium, or name its program in CHROME")


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


class Page:
    def __init__(self, process, url):
        self._process, self._received, self._count, self._session = process, b"", 0, {}
        target = self._ask("Target.createTarget", url="about:blank")
        self._session = self._ask("Target.attachToTarget", flatten=True, **target)
        self._ask("Page.navigate", url=url)

    def _ask(self, method, **params):
        self._count += 1
        request = {"id": self._count, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while True:
            while b"\0" not in self._received:
                more = self._process.stdout.read1()
                assert more, "Chromium has gone"
                self._received += more
            message, self._received = self._received.split(b"\0", 1)
            if (reply := json.loads(message)).get("id") == self._count:
                assert "result" in reply, reply
                return reply["result"]

    def evaluate(self, body):
        """The result of the body of an async JavaScript function."""
        expression = f"(async () => {{ {body} }})()"
        reply = self._ask("Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def screenshot(self):
        return base64.b64decode(self._ask("Page.captureScreenshot")["data"])


@contextmanager
def open_page(folder):
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(_QuietHandler, directory=folder)) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [
            *_FLAGS.split(),
            _ONLY_THIS_MACHINE,
            f"--user-data-dir={profile}",
            *["--no-sandbox"] * (os.geteuid() == 0),
        ]
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", _browser(), *flags]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        ) as process:
            end = partial(os.killpg, process.pid, signal.SIGKILL)
            watchdog = threading.Timer(_PATIENCE, end)
            watchdog.start()
            try:
                yield Page(process, f"http://127.0.0.1:{server.server_port}/")
            finally:
                watchdog.cancel()
                end()
                server.shutdown()
