"""A mock Hugging Face hub that serves one weights file and records its downloads."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def start_model_hub(weights, host="127.0.0.1"):
    """Yield the environment that selects the hub, and the list of client addresses that downloaded."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(weights).hexdigest()}"')
            self.send_header("Content-Length", str(len(weights)))
            self.end_headers()

        def do_GET(self):
            if self.path.endswith("/model.safetensors"):
                downloads.append(self.client_address[0])
            self.do_HEAD()
            self.wfile.write(weights)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {"HF_ENDPOINT": f"http://{host}:{server.server_port}", "HF_HUB_OFFLINE": "0"}, downloads
        server.shutdown()


def create_random_weights(backbone):
    import safetensors.torch
    import timm
    import torch

    torch.manual_seed(0)
    return safetensors.torch.save(timm.create_model(backbone).state_dict())
