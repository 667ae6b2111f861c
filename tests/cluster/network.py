"""Hosts on this machine: each has its own network, processes, name and disk, and a veth link to a switch.

The switch is a thread that passes Ethernet frames on after a delay, since not every kernel has netem. No
host has a route to anywhere else.
"""

import collections
import contextlib
import os
import selectors
import socket
import subprocess
import threading
import time

_SOL_PACKET, _PACKET_VNET_HDR, _EVERY_PROTOCOL = 263, 15, 3
_HEADER = 10  # Before each frame: it carries the checksums and splitting that veth leaves undone.
_BUFFER_BYTES = 4 << 20


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


def unavailable():
    """Why no link can be made in this namespace, if none can."""
    try:
        _ip("link", "add", "name", "probe0", "type", "veth", "peer", "name", "probe1")
        _ip("link", "delete", "dev", "probe0")
        socket.socket(socket.AF_PACKET, socket.SOCK_RAW).close()
    except subprocess.CalledProcessError as error:
        return f"no veth link can be made: {error.stderr.strip()}"
    except OSError as error:
        return f"it needs iproute2's ip command, and packet sockets: {error}"
    return None


class Host:
    """`disk` is at the same place on every host, and each finds only its own files there."""

    def __init__(self, name, number, folder):
        self.name, self.address, self.port = name, f"10.77.0.{number}", f"port{number}"
        self.mac, self.disk, self.own = bytes([2, 0, 0, 0, 0, number]), folder / "disk", folder / name
        for path in (self.disk, self.own):
            path.mkdir(exist_ok=True)
        unshare = ["unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"]
        setup = 'mount --bind "$1" "$2" && echo ready && while :; do sleep 3600; done'
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-c", setup, "sh", self.own, self.disk], stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline() == b"ready\n"
        self._started = []
        _ip(
            "link",
            "add",
            "name",
            self.port,
            "type",
            "veth",
            "peer",
            "name",
            "eth0",
            "netns",
            str(self._holder.pid),
        )
        _ip("link", "set", "dev", self.port, "up")
        self.run("hostname", name)
        self.run("ip", "link", "set", "dev", "lo", "up")
        self.run("ip", "link", "set", "dev", "eth0", "address", self.mac.hex(":"), "up")
        self.run("ip", "address", "add", f"{self.address}/24", "dev", "eth0")

    def _inside(self, command):
        kinds = {"net": "net", "mount": "mnt", "uts": "uts", "pid": "pid_for_children"}
        entering = [f"--{option}=/proc/{self._holder.pid}/ns/{kind}" for option, kind in kinds.items()]
        return ["nsenter", *entering, f"--wd={os.getcwd()}", *map(str, command)]

    def run(self, *command):
        return subprocess.run(self._inside(command), check=True, capture_output=True, text=True).stdout

    def start(self, *command, **options):
        """What it prints goes to the host's log, unless the options say otherwise."""
        with open(self.own.with_suffix(".log"), "a") as log:
            places = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._started.append(subprocess.Popen(self._inside(command), **places | options))
        return self._started[-1]

    def kill(self):
        """SIGKILL for every process on it."""
        self._holder.kill()
        for process in [self._holder, *self._started]:
            process.wait()


class Switch:
    """
    Attributes:
        received: How many bytes each host has been passed, by name.
    """

    def __init__(self, delay):
        self._delay, self._selector = delay, selectors.DefaultSelector()
        self._ports, self._cuts = {}, set()
        self._in_transit = collections.deque()
        self._tripwire = None
        self.received = collections.Counter()
        threading.Thread(target=self._serve, daemon=True).start()

    def connect(self, host):
        port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_EVERY_PROTOCOL))
        port.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
        port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        port.bind((host.port, _EVERY_PROTOCOL))
        port.setblocking(False)
        self._ports = self._ports | {host.mac: (host, port)}
        self._selector.register(port, selectors.EVENT_READ, host)
        return host

    def cut(self, *hosts):
        """Silently drops all of one host's frames, or those between two."""
        self._cuts = self._cuts | {frozenset(hosts)}

    def mend(self, *hosts):
        self._cuts = self._cuts - {frozenset(hosts)}

    def cut_after(self, host, size):
        """Cuts a host off once it has been passed that many more bytes. Returns an event for that."""
        self._tripwire = host, self.received[host.name] + size, threading.Event()
        return self._tripwire[2]

    def _serve(self):
        while True:
            wait = self._in_transit[0][0] - time.monotonic() if self._in_transit else 0.1
            for key, _ in self._selector.select(max(wait, 0)):
                self._take_in(key.fileobj, key.data)
            while self._in_transit and self._in_transit[0][0] <= time.monotonic():
                self._pass_on(*self._in_transit.popleft()[1:])

    def _take_in(self, port, sender):
        with contextlib.suppress(OSError):  # Nothing is left, or the host has gone.
            while True:
                frame, (_, _, kind, *_) = port.recvfrom(1 << 17)
                if kind != socket.PACKET_OUTGOING:
                    self._in_transit.append((time.monotonic() + self._delay, sender, frame))

    def _pass_on(self, sender, frame):
        addressed = self._ports.get(frame[_HEADER : _HEADER + 6])
        for host, port in [addressed] if addressed else self._ports.values():
            if host is sender or any(cut <= {host, sender} for cut in self._cuts):
                continue
            with contextlib.suppress(OSError):
                self.received[host.name] += port.send(frame)
            if self._tripwire and self._tripwire[0] is host and self.received[host.name] > self._tripwire[1]:
                self.cut(host)
                self._tripwire[2].set()
                self._tripwire = None
