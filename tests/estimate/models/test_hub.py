import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import pytest
from huggingface_hub import constants

from gputop.errors import GputopError
from gputop.estimate.models.model import open_model, recounted_from_headers
from tests.estimate.models.configs import GPT2
from tests.support import ROOT

TOKEN = "hf_test"
CONFIGS = {"novel": {"model_type": "novel"}}
HEADER = json.dumps({"weight": {"dtype": "BF16", "shape": [300, 7], "data_offsets": [0, 4200]}}).encode()
WEIGHTS = len(HEADER).to_bytes(8, "little") + HEADER


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers as the Hub does, by the model's name."""

    def do_GET(self):
        _, _, name, *_, filename = self.path.split("/")
        self.server.asked.add(filename)
        allowed = name in ("open", "huge", "novel") or self.headers["Authorization"] == f"Bearer {TOKEN}"
        refusals = {"gated": (401, "GatedRepo"), "empty": (404, "EntryNotFound"), "down": (503, "")}
        status, code = (200, "") if allowed else refusals.get(name, (401, "RepoNotFound"))
        body = (WEIGHTS if filename == "model.safetensors" else json.dumps(CONFIGS.get(name, GPT2)).encode()) * allowed
        self.send_response(status)
        length = 10**10 if name == "huge" else len(body)
        for header in {
            "X-Error-Code": code,
            "X-Repo-Commit": "a" * 40,
            "ETag": '"b"',
            "Content-Length": length,
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def point_at(monkeypatch, port):
    monkeypatch.setattr(constants, "ENDPOINT", endpoint := f"http://127.0.0.1:{port}")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    server = http.server.HTTPServer(("127.0.0.1", 0), Hub)
    server.asked = set()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    point_at(monkeypatch, server.server_port)
    for name, value in {"HF_HUB_CACHE": str(tmp_path), "HF_TOKEN_PATH": "none", "HF_HUB_OFFLINE": False}.items():
        monkeypatch.setattr(constants, name, value)
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield server
    server.shutdown()
    server.server_close()


def error_of(text):
    with pytest.raises(GputopError) as caught:
        open_model(text)
    assert "\n" not in str(caught.value)
    return caught.value


def test_only_the_config_is_fetched(hub):
    assert open_model("org/open").config == open_model("https://huggingface.co/org/open/tree/main").config == GPT2
    assert hub.asked == {"config.json"}


def test_the_headers_on_the_hub_count_a_model_of_an_unknown_type():
    model = open_model("org/novel")
    assert (model.parameters, recounted_from_headers(model).parameters) == (None, 2100)


@pytest.mark.parametrize(
    ("name", "code", "status", "words"),
    [
        ("org/gated", "gated-model", 2, "Accept its terms"),
        ("org/absent", "unknown-model", 2, "Check the name"),
        ("org/empty", "unknown-model", 2, "has no config.json"),
        ("org/huge", "bad-model", 2, "over the limit"),
        ("org/down", "no-network", 3, "it answered 503"),
        ("not an id", "unknown-model", 2, "a size such as 7b"),
    ],
)
def test_each_refusal_has_its_own_message(name, code, status, words):
    error = error_of(name)
    assert (error.code, error.exit_status) == (code, status) and words in str(error)


def test_without_a_network_the_cache_answers(monkeypatch):
    open_model("org/open")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(monkeypatch, deaf.getsockname()[1])
        assert open_model("org/open").config == GPT2
        assert "cannot be reached" in str(error_of("org/other"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "HF_HUB_OFFLINE is set" in str(error_of("org/other"))


def test_the_usual_variables_open_a_gated_model_in_silence(tmp_path):
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    script = "from gputop.estimate.models.model import open_model; print(open_model('org/gated').shape.parameters)"
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("124439808\n", "")
