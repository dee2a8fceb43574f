"""The pages in frames of a phone's width, on a loopback server that notes every request."""

import html
import json
import os
import re
import shutil
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from scripts.simulate import H100, Work, level, simulate
from tests.commands.report.pages import HOSTILE, hostile_snapshot, snapshot, written

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync --no-proxy-server --user-data-dir=profile --dump-dom"
)
INSPECTOR = """<link rel="icon" href="data:,"><script>onload = () => {
  const seen = [...document.querySelectorAll("iframe")].map(({name, contentWindow: page}) => [name, {
    title: page.document.title,
    requests: page.performance.getEntriesByType("resource").length,
    overflows: page.document.documentElement.scrollWidth > page.innerWidth,
    lines: [...page.document.querySelectorAll(".util .line")].map(
      line => [line.getBoundingClientRect().width, page.getComputedStyle(line).stroke]),
  }]);
  document.body.textContent = JSON.stringify(Object.fromEntries(seen));
}</script>"""


def inspected(pages):
    """What the browser saw of each page, and the paths that it asked for."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    for name, page in pages.items():
        Path(f"{name}.html").write_text(page, encoding="utf-8")
    frames = "".join(f'<iframe name="{name}" src="{name}.html" width="375"></iframe>' for name in pages)
    Path("index.html").write_text(INSPECTOR + frames)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        try:
            url = f"http://127.0.0.1:{server.server_port}/"
            done = subprocess.run([CHROMIUM, *flags, url], capture_output=True, encoding="utf-8", timeout=120)
        finally:
            server.shutdown()
    body = re.search("<body>({.*})</body>", done.stdout)
    assert body, done.stderr
    return json.loads(html.unescape(body[1])), set(requests)


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
def test_the_page_renders_asks_for_nothing_and_runs_no_script():
    node = simulate(H100, 16, [Work("torchrun train.py", level(95), level(30000), gpus=range(16))], 30, 2)
    hostile = written(hostile_snapshot(" ".join(HOSTILE)))
    without_policy, policies = re.subn('<meta http-equiv="Content-Security-Policy".*>', "", hostile)
    pages = {
        "node": written(snapshot("node.jsonl.gz", node)),
        "hostile": hostile,
        "escaping_alone": without_policy,
        "policy_alone": hostile.replace("<main>", "<main>" + HOSTILE[0]),
        "neither": without_policy.replace("<main>", "<main>" + HOSTILE[0].replace("/leak", "/control")),
    }
    seen, requests = inspected(pages)

    assert policies == 1 and seen.pop("neither")["title"] == "pwned"  # the test can tell
    assert requests == {"/", "/control", *(f"/{name}.html" for name in pages)}
    assert all(page["title"].endswith("gputop report") for page in seen.values())
    for name in ("node", "hostile", "escaping_alone"):
        assert (seen[name]["requests"], seen[name]["overflows"]) == (0, False)
    assert len(seen["node"]["lines"]) == 16
    assert all(width > 200 and stroke.startswith("rgb") for width, stroke in seen["node"]["lines"])
