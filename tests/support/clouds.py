"""Azurite and a GCS emulator on loopback, and the settings that keep the clients from talking to anything else."""

import base64
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from pathlib import Path

from tests.support.s3 import HOST, free_port

ROOT = Path(__file__).parents[2]
AZURITE = ROOT / ".tools/azurite/node_modules/.bin/azurite-blob"
ACCOUNT, KEY = "dummy", base64.b64encode(b"dummy-key").decode()
NO_PROXY = {"NO_PROXY": "127.0.0.1,localhost", "no_proxy": "127.0.0.1,localhost"}


class _Server:
    """A context manager. It has a bucket named `test`."""

    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()

    def __enter__(self):
        # Where there is setpriv, the server ends with a test run that is killed.
        command = [*(("setpriv", "--pdeathsig", "KILL") if shutil.which("setpriv") else ()), *self._command()]
        environment = {**os.environ, "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}", "PYTHONPATH": str(ROOT)}
        with (self.folder / "log").open("ab") as out:
            self._process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=out, stderr=out)
        deadline = time.monotonic() + 90
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(ConnectionRefusedError), socket.create_connection((HOST, self.port)):
                self._make_bucket()
                return self
            time.sleep(0.1)
        self.__exit__()
        raise RuntimeError(f"The server did not start:\n{(self.folder / 'log').read_text()[-3000:]}")

    def __exit__(self, *error):
        self._process.kill()
        self._process.wait()

    def _make_bucket(self):
        pass

    def new_url(self):
        return f"{self.scheme}://test/{uuid.uuid4().hex}"


class Azurite(_Server):
    scheme = "az"
    absent = None if AZURITE.exists() and shutil.which("node") else "Azurite is not installed: run scripts/setup-azure"

    def _command(self):
        return [
            *(AZURITE, "--blobHost", HOST, "--blobPort", str(self.port)),
            *("--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"),
        ]

    def environment(self, port=None, key=KEY):
        """With a connection string, adlfs looks for no other credentials."""
        endpoint = f"http://{HOST}:{port or self.port}/{ACCOUNT}"
        text = f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};AccountKey={key};BlobEndpoint={endpoint}"
        return {"AZURE_STORAGE_CONNECTION_STRING": text, **NO_PROXY}

    def _make_bucket(self):
        from azure.storage.blob import BlobServiceClient

        text = self.environment()["AZURE_STORAGE_CONNECTION_STRING"]
        with BlobServiceClient.from_connection_string(text, use_env_settings=False) as client:
            client.create_container("test")


class GcsEmulator(_Server):
    scheme = "gs"
    absent = None if importlib.util.find_spec("gcp_storage_emulator") else "gcp-storage-emulator is not installed"

    def _command(self):
        return [sys.executable, "-m", "tests.support.clouds", str(self.port)]

    def environment(self, port=None):
        """fsspec reads its own variable on import: a process that has done that must also set `fsspec.config.conf`."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{HOST}:{port or self.port}",
            "FSSPEC_GS_TOKEN": "anon",
            # gcsfs's telemetry and Google's credentials would each ask the cloud's metadata server.
            "GCSFS_NO_TELEMETRY": "1",
            "NO_GCE_CHECK": "true",
            **NO_PROXY,
        }


def _serve_gcs(port):
    """The emulator, with two things that it lacks: empty uploads, and `ifGenerationMatch` as Google documents it."""
    from gcp_storage_emulator import server
    from gcp_storage_emulator.exceptions import NotFound
    from gcp_storage_emulator.handlers import buckets
    from gcp_storage_emulator.storage import Storage

    storage, one_at_a_time = Storage(use_memory_fs=True), threading.Lock()
    buckets.create_bucket("test", storage)

    def serialised(handler, request, response, storage):
        # The body is read outside the lock, since a client may be killed halfway.
        if request.data is None and request.query.get("uploadType") == ["media"]:
            request._data = b""
        with one_at_a_time:
            if wanted := request.query.get("ifGenerationMatch"):
                name = request.params.get("object_id") or request.query["name"][0]
                generation = "0"
                with suppress(NotFound):
                    generation = storage.get_file_obj(request.params["bucket_name"], name)["generation"]
                if [generation] != wanted:
                    response.status = HTTPStatus.PRECONDITION_FAILED
                    return
            handler(request, response, storage)

    for _, handlers in server.HANDLERS:
        handlers.update({method: partial(serialised, handler) for method, handler in handlers.items()})
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((HOST, port), partial(server.RequestHandler, storage)).serve_forever()


if __name__ == "__main__":
    _serve_gcs(int(sys.argv[1]))
