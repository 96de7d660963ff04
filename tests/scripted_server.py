"""A language model's server on loopback that says what it is told to, in Anthropic's or OpenAI's form."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-4f9a1c77e0d2"
TOKENS = 1000


def answer(path, text, is_cut_off):
    if path.endswith("/messages"):
        return {
            "content": [{"type": "thinking", "thinking": "", "signature": ""}, {"type": "text", "text": text}],
            "stop_reason": "max_tokens" if is_cut_off else "end_turn",
            "usage": {"input_tokens": TOKENS - 1, "output_tokens": 1},
        }
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "length" if is_cut_off else "stop"}
    return {"choices": [choice], "usage": {"prompt_tokens": TOKENS - 1, "completion_tokens": 1}}


@contextmanager
def serving(script):
    """Gives the environment and the requests.

    A step is a reply, an HTTP status, a status with its whole body, or in a list a cut-off reply.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            step = (script.pop(0) if script else 400) if KEY in str(self.headers) else 401
            if isinstance(step, int):
                status, body = step, {"error": {"message": f"no, {KEY}"}}
            elif isinstance(step, tuple):
                status, body = step
            else:
                status, body = 200, answer(self.path, "".join(step), isinstance(step, list))
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "10")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {"API_KEY": KEY, "BASE_URL": f"http://127.0.0.1:{server.server_port}"}
        env = {f"{provider}_{name}": value for provider in ("ANTHROPIC", "OPENAI") for name, value in settings.items()}
        try:
            yield env | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}, requests
        finally:
            server.shutdown()


def relu_reply(body):
    code = f"import os, torch\n\ndef relu_kernel_impl(x):\n    {body}\n"
    return f"Here it is.\n```python\n{code}```\nUse `relu_kernel_impl(x)`."
