"""An SFTP and an FTP server on loopback, each on a thread. Both note their logins, and can misbehave."""

import asyncio
import contextlib
import logging
import threading
from dataclasses import dataclass, field
from pathlib import Path

USER, PASSWORD = "me", "dummy"


@dataclass
class Served:
    """`refusing` has "overwrite", and for FTP "MLSD", or a command and a file's name to fail on."""

    folder: Path
    port: int = 0
    logins: list = field(default_factory=list)  # The passwords tried.
    sessions: set = field(default_factory=set)  # Those still open.
    refusing: set = field(default_factory=set)


@contextlib.contextmanager
def sftp(folder):
    import asyncssh

    served = Served(folder)

    class Server(asyncssh.SSHServer):
        def connection_made(self, connection):
            served.sessions.add(self)

        def connection_lost(self, error):
            served.sessions.discard(self)

        def password_auth_supported(self):
            return True

        def validate_password(self, user, password):
            served.logins.append(password)
            return (user, password) == (USER, PASSWORD)

    class Files(asyncssh.SFTPServer):
        def posix_rename(self, old, new):
            if "overwrite" in served.refusing:
                raise asyncssh.SFTPOpUnsupported("no such extension")
            super().posix_rename(old, new)

    async def listen():
        return await asyncssh.listen(
            "127.0.0.1",
            0,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            server_factory=Server,
            sftp_factory=lambda channel: Files(channel, chroot=bytes(folder)),
            gss_host=None,
        )

    loop = asyncio.new_event_loop()
    listener = loop.run_until_complete(listen())
    served.port = listener.get_port()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield served
    finally:
        loop.call_soon_threadsafe(listener.close)
        loop.call_soon_threadsafe(loop.stop)


@contextlib.contextmanager
def ftp(folder):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.ioloop import IOLoop
    from pyftpdlib.servers import FTPServer

    served, stopped = Served(folder), threading.Event()

    class Handler(FTPHandler):
        authorizer, auth_failed_timeout = DummyAuthorizer(), 0.001

        def on_connect(self):
            served.sessions.add(self)

        def on_disconnect(self):
            served.sessions.discard(self)

        def pre_process_command(self, line, command, argument):
            if command == "PASS":
                served.logins.append(argument)
            if command == "MLSD" and "MLSD" in served.refusing:
                self.respond("500 Unknown command.")
            elif (command, argument.rpartition("/")[2]) in served.refusing:
                self.respond("425 Cannot open a data connection.")
            elif command == "RNTO" and "overwrite" in served.refusing and (folder / argument[1:]).exists():
                self.respond("550 The file exists.")
            else:
                super().pre_process_command(line, command, argument)

    def serve():
        while not stopped.is_set():
            server.ioloop.loop(timeout=0.02, blocking=False)
        server.close_all()

    logging.getLogger("pyftpdlib").setLevel(logging.CRITICAL)
    Handler.authorizer.add_user(USER, PASSWORD, str(folder), "elradfmw")
    server = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop())
    served.port = server.address[1]
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield served
    finally:
        stopped.set()
        thread.join()
