"""What goes wrong with the Hub, against a scripted server on loopback."""

import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from opgauge.cases.hub import CORPUS, CORPUS_REVISION, MAIN_FILE, MAPPING_FILE

BODY = b"0123456789"
# huggingface_hub reads its settings when it is imported, and sleeps between its retries.
FETCH = """
import json, sys, time
time.sleep = lambda _: None
from opgauge.cases.hub import hub_files
from opgauge.records.errors import OpgaugeError
for source in sys.argv[1:]:
    try:
        print(json.dumps([path.name for path in hub_files(f"hf://datasets/{source}")]))
    except OpgaugeError as error:
        print(json.dumps(str(error)))
"""
SERVED = {
    "a/b/resolve/refs%2Fpr%2F1/folder/cases.txt",
    "a/b/resolve/my%2Fbranch/cases.txt",
    "a/cut/resolve/main/cases.txt",
    f"{CORPUS}/resolve/{CORPUS_REVISION}/{MAIN_FILE}",
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.removeprefix("/datasets/")
        name = path.split("/")[1]
        self.send_response(200 if path in SERVED else int(name) if name.isdigit() else 500)
        self.send_header("X-Repo-Commit", CORPUS_REVISION)
        self.send_header("ETag", "e" * 64)
        self.send_header("Content-Length", str(len(BODY) * (path in SERVED)))
        self.end_headers()
        return BODY if path in SERVED and name != "cut" else b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def fetch(tmp_path):
    def fetching(*sources, **more):
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), **more}
        env |= {"HF_HUB_CACHE": str(tmp_path), "NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", FETCH, *sources]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield fetching
        server.shutdown()


def test_revisions_with_slashes_and_each_failures_own_cause(fetch):
    sources = ["a/b@refs/pr/1/folder/cases.txt", "a/b@my%2Fbranch/cases.txt", "a/cut/cases.txt", "a/403", "a/429"]
    (pull_request, branch, cut, forbidden, limited), _ = fetch(*sources)
    assert pull_request == branch == ["cases.txt"]
    assert "cannot fetch cases.txt" in cut
    assert "answered 403" in forbidden and "token" in forbidden
    assert "answered 429" in limited and "rate limit" in limited


def test_offline_the_main_file_is_enough(fetch):
    assert fetch(f"{CORPUS}/{MAIN_FILE}")[0] == [[MAIN_FILE]]
    files, notice = fetch(CORPUS, HF_HUB_OFFLINE="1")
    assert files == [[MAIN_FILE]]
    assert f"{MAPPING_FILE} is not in the cache, so its cases have no models" in notice
