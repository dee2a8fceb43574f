"""A Prometheus of one's own on loopback, and a past to put in it. The integration tests use these too."""

import json
import socket
import subprocess
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from gputop.collectors.web import Access, Endpoint
from gputop.errors import SourceError

BLOCK_S = 6 * 3600  # promtool reads its whole input again for each block
START_S = 120


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return int(listening.getsockname()[1])


def backfill(folder: Path, lines: Iterable[str]) -> None:
    """OpenMetrics lines, with their times in seconds."""
    with (path := folder / "past.txt").open("w") as file:
        file.writelines(lines)
        file.write("# EOF\n")
    create = ["promtool", "tsdb", "create-blocks-from", "--quiet", f"--max-block-duration={BLOCK_S}s", "openmetrics"]
    subprocess.run([*create, path, folder / "data"], check=True)
    path.unlink()


def scraping(name: str, interval_s: int, ports: Iterable[int]) -> dict[str, Any]:
    targets = [f"127.0.0.1:{port}" for port in ports]
    return {"job_name": name, "scrape_interval": f"{interval_s}s", "static_configs": [{"targets": targets}]}


class Prometheus:
    """It may be entered again, and then has the same port and data."""

    def __init__(
        self,
        folder: Path,
        config: object = None,
        flags: Sequence[str] = (),
        url: str = "http://{}",
        access: Access | None = None,
    ) -> None:
        address = f"127.0.0.1:{free_port()}"
        self.url = url.format(address)
        self._server, self._log = Endpoint(self.url, access), folder / "prometheus.log"
        (folder / "prometheus.yml").write_text(json.dumps(config or {}))
        self._argv = [
            "prometheus",
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'data'}",
            "--storage.tsdb.retention.time=10y",
            "--storage.tsdb.max-block-duration=2h",  # no compaction
            f"--web.listen-address={address}",
            *flags,
        ]

    def __enter__(self) -> "Prometheus":
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._argv, stdout=log, stderr=log)
        deadline = time.monotonic() + START_S
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if "ready to receive" in self._log.read_text():  # so the port is its own
                    self._server.get("/-/ready")
                    return self
            except SourceError:
                pass
            time.sleep(0.1)
        self.__exit__()
        raise RuntimeError(f"Prometheus did not start: {self._log.read_text()[-2000:]}")

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._log.write_text(self._log.read_text().replace("ready to receive", "was ready"))

    def query(self, text: str) -> list[dict[str, Any]]:
        result: list[dict[str, Any]] = json.loads(self._server.get("/api/v1/query", {"query": text}))["data"]["result"]
        return result
