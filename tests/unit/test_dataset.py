"""Fetching GSM8K, from a stand-in for the hub on this machine."""

import hashlib
import http.server
import io
import json
import os
import subprocess
import sys
import threading

import pyarrow
import pytest
from pyarrow import parquet

from pytest_kvguard.accuracy import dataset
from pytest_kvguard.accuracy.rows import read_rows
from pytest_kvguard.domain.errors import SetupError

ROWS = {split: [{"question": f"{split}: 2 \u00d7 2?", "answer": "4\n#### 4"}] for split in ("train", "test")}
FETCH = """
import sys
from pytest_kvguard.accuracy import dataset
from pytest_kvguard.domain.errors import SetupError
try:
    print(dataset.fetch(None))
except SetupError as error:
    sys.exit(str(error))
assert "torch" not in sys.modules
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path, self.headers["User-Agent"]))
        content = self.server.files.get(self.path, b"")
        self.send_response(200 if content else 503)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.files.get(self.path, b""))


def address(split):
    return f"/datasets/openai/gsm8k/resolve/main/main/{split}-00000-of-00001.parquet"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.files = [], {}
    for split, rows in ROWS.items():
        content = io.BytesIO()
        parquet.write_table(pyarrow.Table.from_pylist(rows), content)
        server.files[address(split)] = content.getvalue()
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("KVGUARD_CACHE", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def start_fetch():
    """In a process of its own, because the hub's library reads its address at import."""
    return subprocess.Popen([sys.executable, "-c", FETCH], stderr=subprocess.PIPE, text=True)


def test_two_runs_at_once_download_each_file_once_and_nothing_else(hub):
    assert not dataset.is_cached()
    runs = [start_fetch(), start_fetch()]
    assert [(run.communicate()[1], run.returncode) for run in runs] == [("", 0)] * 2
    assert [path for method, path, _ in hub.requests if method == "GET"] == list(hub.files)
    assert all(path in hub.files and "torch" not in agent for _, path, agent in hub.requests)

    hub.requests.clear()
    assert dataset.is_cached()
    assert dataset.fetch(None) == ROWS
    assert hub.requests == []

    (dataset.cache_folder() / "test.jsonl").write_text("{")
    with pytest.raises(SetupError, match=r"not JSON.*Delete"):
        dataset.fetch(None)


def test_a_failing_hub_is_asked_once_and_nothing_is_left_half_cached(hub):
    del hub.files[address("test")]
    (message,) = start_fetch().communicate()[1].splitlines()
    assert message.startswith("Cannot get openai/gsm8k from the hub")
    assert "--kvguard-gsm8k-data" in message
    assert [path for _, path, _ in hub.requests].count(address("test")) == 1
    assert not dataset.is_cached()


def test_a_given_folder_is_checked_and_the_hub_is_left_alone(hub, gsm8k_data, tmp_path):
    assert dataset.fetch(gsm8k_data) == read_rows(gsm8k_data)
    with pytest.raises(SetupError, match=r"train\.jsonl"):
        dataset.fetch(tmp_path)
    assert hub.requests == []


def test_data_files_may_have_a_bom_crlf_and_blank_lines(tmp_path):
    row = {"question": "one\u2028two", "answer": "#### 1"}
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_bytes(
            f"\ufeff{json.dumps(row, ensure_ascii=False)}\r\n\r\n".encode()
        )
    assert read_rows(tmp_path) == {"train": [row], "test": [row]}
    (tmp_path / "test.jsonl").write_text('\n{"question": "no answer"}')
    with pytest.raises(SetupError, match=r"test.jsonl, line 2"):
        read_rows(tmp_path)
