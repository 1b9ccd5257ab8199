"""Real S3, SFTP and FTP servers on loopback, as fixtures. Each gives a `Place` that is not there yet."""

import functools
import getpass
import http.server
import os
import select
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
import types
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import fsspec
import pytest

from tests.helpers import eventually, extra, unsanitized

PASSWORD = "hunter2"


class Relay(socketserver.ThreadingTCPServer):
    """The network in front of a server. `upstream` is a context manager for a socket that leads there.

    `on_request(data)` sees what clients send. It may answer "cut", to end that connection; "lose reply", to
    end it once the server has acted; or "freeze", to pass nothing more on any connection.
    """

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), None)
        self.upstream, self.port = upstream, self.server_address[1]
        self.clients, self.accepted, self.is_frozen = set(), 0, False
        self.on_request = lambda data: None

    def finish_request(self, client, _):
        self.accepted += 1
        self.clients.add(client)
        try:
            with suppress(OSError), self.upstream() as server:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while self._pass_on(client, server):
                    pass
        finally:
            self.clients.remove(client)

    def _pass_on(self, client, server):
        source = select.select([client] if self.is_frozen else [client, server], [], [])[0][0]
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        data = source.recv(1 << 16)
        action = self.on_request(data) if data and source is client else None
        self.is_frozen |= action == "freeze"
        if not self.is_frozen and action != "cut":
            (server if source is client else client).sendall(data)
        if action == "lose reply":
            select.select([server], [], [], 1)  # Some of SSH's packets have none.
        return data and action not in ("cut", "lose reply")

    def cut(self):
        """As a restart of the server does, or its limit on idle time."""
        for client in list(self.clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)


@dataclass
class Place:
    """`folder` is where a server keeps it. An FTP server answers what `refuse(command, argument)` returns."""

    url: str
    options: dict = field(default_factory=dict)
    folder: Path | None = None
    relay: Relay | None = None
    refuse: object = None
    sftp_flags: str = ""

    def sizes(self):
        if self.folder:
            files = (file for file in self.folder.rglob("*") if file.is_file())
            return {str(file.relative_to(self.folder)): file.stat().st_size for file in files}
        fs, root = fsspec.url_to_fs(self.url, **self.options)
        fs.invalidate_cache()
        return {name[len(root) + 1 :]: entry["size"] for name, entry in fs.find(root, detail=True).items()}

    def read(self, name):
        if self.folder:
            return (self.folder / name).read_bytes()
        fs, root = fsspec.url_to_fs(self.url, **self.options)
        return fs.cat_file(f"{root}/{name}")

    def write(self, name, content):
        if self.folder:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(content)
        else:
            fs, root = fsspec.url_to_fs(self.url, **self.options)
            fs.pipe_file(f"{root}/{name}", content)


@contextmanager
def relaying(upstream):
    with Relay(upstream) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
            relay.cut()


@pytest.fixture(scope="session")
def s3_server():
    """Moto's, in a process of its own."""
    extra("s3fs")
    extra("moto.server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=unsanitized()
    ) as server:

        def listens():
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listens, 60)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": s3_server}
    fsspec.filesystem("s3", **options).mkdir(bucket := f"bucket-{uuid.uuid4().hex}")
    return Place(f"s3://{bucket}/run", options)


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    """(the command by which OpenSSH serves one connection, the key that it lets in, its own keys)."""
    paramiko = extra("paramiko")
    if not (program := shutil.which("sshd", path=f"{os.defpath}:/usr/sbin")):
        (pytest.fail if os.environ.get("MMREPLAY_TEST_EXTRAS") else pytest.skip)("it needs OpenSSH's server")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # Root's sshd insists on it; its service would make it.
    keys = tmp_path_factory.mktemp("keys")
    host_keys = {"host": paramiko.ECDSAKey.generate(), "rsa": paramiko.RSAKey.generate(2048)}
    for name, host_key in host_keys.items():
        host_key.write_private_key_file(keys / name)
    (key := paramiko.ECDSAKey.generate()).write_private_key_file(keys / "user")
    (keys / "allowed").write_text(f"restrict {key.get_name()} {key.get_base64()}\n")
    off = ("UsePAM", "UseDNS", "StrictModes", "PasswordAuthentication", "KbdInteractiveAuthentication")
    settings = [f"AuthorizedKeysFile={keys}/allowed", *(f"{name}=no" for name in off)]
    settings += [f"HostKey={keys}/{name}" for name in host_keys]
    command = [program, "-i", "-e", "-f", os.devnull, *(f"-o{each}" for each in settings)]
    return command, str(keys / "user"), [f"{k.get_name()} {k.get_base64()}" for k in host_keys.values()]


@pytest.fixture
def sftp(sshd, tmp_path, monkeypatch):
    """The user's home is a new folder, whose known hosts have the server."""

    @contextmanager
    def upstream():
        ours, theirs = socket.socketpair()
        command = [*sshd[0], f"-oSubsystem=sftp internal-sftp -d {tmp_path} {place.sftp_flags}"]
        with theirs:
            server = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL)
        with server, ours:
            yield ours

    options = {"key_filename": sshd[1], "allow_agent": False, "look_for_keys": False}
    with relaying(upstream) as relay:
        (tmp_path / "home/.ssh").mkdir(parents=True)
        lines = [f"[127.0.0.1]:{relay.port} {key}\n" for key in sshd[2]]
        (tmp_path / "home/.ssh/known_hosts").write_text("".join(lines))
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        folder = tmp_path / "served/deep/run"
        place = Place(f"sftp://{getpass.getuser()}@127.0.0.1:{relay.port}{folder}", options, folder, relay)
        yield place


@pytest.fixture
def ftp(tmp_path):
    handlers, ioloop = extra("pyftpdlib.handlers"), extra("pyftpdlib.ioloop")

    class Files(extra("pyftpdlib.filesystems").AbstractedFS):
        def chdir(self, path):
            """The original moves the whole process."""
            os.close(os.open(path, os.O_DIRECTORY))
            self.cwd = self.fs2ftp(path)

    class Handler(handlers.FTPHandler):
        authorizer = extra("pyftpdlib.authorizers").DummyAuthorizer()
        abstracted_fs, auth_failed_timeout = Files, 0.001

        def pre_process_command(self, line, command, argument):
            if reply := place.refuse and place.refuse(command, argument):
                self.respond(reply)
            else:
                super().pre_process_command(line, command, argument)

    def serve():
        while not done.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    (home := tmp_path / "served").mkdir()
    Handler.authorizer.add_user("me", PASSWORD, str(home), perm="elradfmw")
    server = extra("pyftpdlib.servers").FTPServer(("127.0.0.1", 0), Handler, ioloop.IOLoop())
    done, thread = threading.Event(), threading.Thread(target=serve, daemon=True)
    thread.start()
    with relaying(lambda: socket.create_connection(server.address)) as relay:
        place = Place(f"ftp://me:{PASSWORD}@127.0.0.1:{relay.port}/deep/run", {}, home / "deep/run", relay)
        yield place
    done.set()
    thread.join()


@pytest.fixture(params=["local", "memory", "s3", "sftp", "ftp"])
def place(request, tmp_path):
    if request.param == "local":
        return Place(str(tmp_path / "deep/run"), folder=tmp_path / "deep/run")
    if request.param == "memory":
        return Place(f"memory://{uuid.uuid4().hex}/run")
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["sftp", "ftp"])
def server(request):
    """The places that are reached by one lasting connection."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def web(tmp_path):
    """A plain web server, which lists nothing and knows no ranges. It has `folder`, `url` and `requests`.

    `intercept(handler)` sees each request first. It may return a status to fail with, or True if it has
    answered by itself.
    """
    extra("aiohttp")
    (folder := tmp_path / "served").mkdir()
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            answer = served.intercept(self)
            if not answer:
                return super().send_head()
            return None if answer is True else self.send_error(answer)

        def list_directory(self, path):
            self.send_error(404)

        def log_request(self, code, size=None):
            requests.extend([self.path] * (self.command == "GET" and code == 200))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=folder)
    ) as server:
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        served = types.SimpleNamespace(folder=folder, url=url, requests=requests, intercept=lambda _: None)
        yield served
        server.shutdown()
