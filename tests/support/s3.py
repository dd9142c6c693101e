"""A real S3 server on loopback: SeaweedFS where `scripts/setup` could install it, else moto."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

WEED = Path(__file__).parents[2] / ".tools/seaweedfs/bin/weed"
HOST = "127.0.0.1"
KEY, SECRET = "dummy-key", "dummy-secret"


def free_port():
    """A port that is free along with its gRPC twin, 10,000 higher.

    Both are below the range that outgoing connections draw from, so they stay free while the server is down.
    """
    while True:
        port = random.SystemRandom().randrange(11000, 21000)
        with suppress(OSError), socket.create_server((HOST, port)), socket.create_server((HOST, port + 10000)):
            return port


def client_environment(endpoint):
    """What makes s3fs and botocore talk to `endpoint` and to nothing else."""
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1,localhost",
        "no_proxy": "127.0.0.1,localhost",
    }


class S3Server:
    """Use it as a context manager. `kill` and `start` make an outage; only SeaweedFS keeps its data through one."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.real = WEED.exists()  # moto also takes any credentials
        self._ports = {}
        while len(set(self._ports.values())) < 4:
            self._ports = {part: free_port() for part in ("s3", "master", "volume", "filer")}
        self.port = self._ports["s3"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = client_environment(self.endpoint)
        self._process = None
        self._clients = {}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.kill()

    def _command(self):
        if not self.real:
            return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (self.folder / "users.json").write_text(json.dumps({"identities": [user]}))
        return [
            *(WEED, "-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.electionTimeout=100ms", "-master.heartbeatInterval=50ms"),
            *("-master.volumeSizeLimitMB=4096", "-volume.max=200", "-volume.minFreeSpace=0"),
            *("-s3", "-s3.config=users.json", "-s3.port.iceberg=0"),
            *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
            *(f"-{part}.port={port}" for part, port in self._ports.items()),
        ]

    def launch(self):
        """Start the process, unless it runs. SeaweedFS then idles for 15 s, which a caller can spend otherwise."""
        if self._process:
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        environment = {**os.environ, **self.environment}
        # Where there is setpriv, the server ends with a test run that is killed.
        command = [*(("setpriv", "--pdeathsig", "KILL") if shutil.which("setpriv") else ()), *self._command()]
        with (self.folder / "log").open("ab") as out:
            self._process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=out, stderr=out)

    def start(self):
        """Return once the server stores and serves an object."""
        from botocore.exceptions import BotoCoreError, ClientError

        self.launch()
        log = self.folder / "log"
        client, deadline = self.client(), time.monotonic() + 90
        probe = f"ready-{uuid.uuid4().hex}"
        while True:
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket="test")
                # SeaweedFS takes one write at once, and holds up the second until it has run for 15 s.
                for _ in range(2):
                    client.put_object(Bucket="test", Key=probe, Body=b"ready")
                client.get_object(Bucket="test", Key=probe)["Body"].read()
                return
            except (BotoCoreError, ClientError) as error:
                if self._process.poll() is not None or time.monotonic() > deadline:
                    self.kill()
                    raise RuntimeError(f"The S3 server did not start:\n{log.read_text()[-3000:]}") from error
                time.sleep(0.1)

    def kill(self):
        process, self._process = self._process, None
        if process:
            process.kill()
            process.wait()
        for part, port in self._ports.items():
            Path(f"/tmp/seaweedfs-{part}-grpc-{port + 10000}.sock").unlink(missing_ok=True)

    def client(self):
        """A plain botocore client, independent of distckpt. Making one takes longer than most tests' requests."""
        if os.getpid() not in self._clients:
            self._clients[os.getpid()] = self._connect()
        return self._clients[os.getpid()]

    def _connect(self):
        import botocore.config
        import botocore.session

        config = botocore.config.Config(retries={"total_max_attempts": 1}, max_pool_connections=32, proxies={})
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        return botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=self.endpoint, config=config, **keys
        )

    def new_url(self):
        """A folder that nothing has used, in the bucket `test`."""
        return f"s3://test/{uuid.uuid4().hex}"

    def keys(self, url):
        """The names of all objects under a URL, relative to it."""
        bucket, prefix = f"{url[5:]}/".split("/", 1)
        pages = self.client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        names = (entry["Key"][len(prefix) :] for page in pages for entry in page.get("Contents", ()))
        return sorted(name for name in names if name and not name.endswith("/"))


class Gateway(S3Server):
    """Another S3 server over a running SeaweedFS's data, which starts at once, and can be killed by itself."""

    def __init__(self, server, folder):
        super().__init__(folder)
        self._ports, self._server = {"s3": self.port}, server

    def _command(self):
        return [
            *(WEED, "-logtostderr", "s3", f"-ip.bind={HOST}", f"-port={self.port}", "-port.iceberg=0"),
            *(f"-filer={HOST}:{self._server._ports['filer']}", f"-config={self._server.folder / 'users.json'}"),
            "-localSocket=s3.sock",
        ]


class Link:
    """The network between clients and a server: it counts bytes, and can be cut, held up or made to throttle."""

    def __init__(self, server):
        self.uploaded = self.downloaded = 0
        self.down = False  # connections are dropped
        self.throttle = 0  # so many requests get a 503
        self.open = threading.Event()  # while it is clear, requests wait
        self.open.set()
        self.on_upload = lambda data: None
        self._target = (HOST, server.port)
        self._counting = threading.Lock()
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.environment = client_environment(f"http://{HOST}:{self.port}")
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.down = True
        self.open.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=self._pump, args=(server, client, False), daemon=True)
            answers.start()
            self._pump(client, server, True)
            answers.join()

    def _pump(self, source, target, upward):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                with self._counting:
                    self.uploaded += len(data) * upward
                    self.downloaded += len(data) * (not upward)
                    throttled = upward and self.throttle > 0
                    self.throttle -= throttled
                if throttled:
                    source.sendall(b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                    break
                if upward:
                    self.on_upload(data)
                    self.open.wait()
                if self.down:
                    break
                target.sendall(data)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
