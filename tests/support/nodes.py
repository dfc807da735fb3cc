"""Simulated nodes: Linux namespaces, each with its own address, processes and disk. Requires root."""

import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Thread

import psutil

from support.command import CHECKOUT

BRIDGE_ADDRESS = "10.0.0.1"
_UNSHARE_COMMAND = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Only /mnt and /dev/shm can be written. As the first process, the shell also reaps orphans.
_BOOT_SCRIPT = """
mount --bind "$1" /mnt && mount -t tmpfs tmpfs /dev/shm && hostname "$2" && ip link set lo up
mount --bind /mnt/hosts /etc/hosts
for path in / /tmp "$3"; do mount -o remount,bind,ro "$(findmnt -n -o TARGET -T "$path" | tail -1)"; done
echo ready; sleep infinity & wait
"""


def build_isolated_command(*command):
    """Wrap `command` in new namespaces, without outside network access. Its descendants exit with it."""
    return [*_UNSHARE_COMMAND, *map(str, command)]


def _run_command(line):
    subprocess.run(line.split(), check=True)


def create_bridge(directory):
    """Create the bridge that connects the nodes, with DNS disabled. Call this in an isolated command."""
    assert os.getpid() == 1, "this would change the machine's own network"
    _run_command("ip link set lo up")
    _run_command("ip link add switch type bridge")
    _run_command(f"ip address add {BRIDGE_ADDRESS}/24 dev switch")
    _run_command(
        "ip address add 8.8.8.8/32 dev switch"
    )  # Ray learns its own address from its route to this one
    _run_command("ip link set switch up")
    hosts = "127.0.0.1 localhost\n"
    for name, text in {"hosts": hosts, "nsswitch.conf": "passwd: files\nhosts: files\n"}.items():
        (directory / name).write_text(text)
        _run_command(f"mount --bind {directory / name} /etc/{name}")


class Node:
    def __init__(self, host_number, directory, environment):
        self.address, self._link = f"10.0.0.{host_number}", f"node{host_number}"
        self.disk = Path(directory, self._link)
        (self.disk / "tmp").mkdir(parents=True)
        # As on Debian and Ubuntu, the hostname resolves to an address that other nodes cannot reach.
        (self.disk / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {self._link}\n")
        self._environment = environment | {"HOME": "/mnt", "TMPDIR": "/mnt/tmp", "HF_HOME": "/mnt/hub"}
        boot = build_isolated_command("bash", "-ec", _BOOT_SCRIPT, "boot", self.disk, self._link, CHECKOUT)
        self._unshare_process = subprocess.Popen(boot, stdout=subprocess.PIPE)
        assert self._unshare_process.stdout.readline() == b"ready\n"
        [self._init_process] = psutil.Process(self._unshare_process.pid).children()
        _run_command(f"ip link add {self._link} type veth peer name eth0 netns {self._init_process.pid}")
        _run_command(f"ip link set {self._link} master switch up")
        for line in (
            f"address add {self.address}/24 dev eth0",
            "link set eth0 up",
            f"route add default via {BRIDGE_ADDRESS}",
        ):
            self.run("ip", *line.split())

    def start_command(self, *command, **environment):
        """Start `command` in the checkout, with stdout and stderr on one pipe."""
        enter = ["nsenter", f"--target={self._init_process.pid}", "--net", "--mount", "--uts", "--pid"]
        return subprocess.Popen(
            [*enter, "env", "-C", CHECKOUT, *map(str, command)],
            env=self._environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *command, **environment):
        process = self.start_command(*command, **environment)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        return output

    def find_processes(self, prefix):
        """Return the node's processes whose command line starts with `prefix`."""
        namespace, matches = os.readlink(f"/proc/{self._init_process.pid}/ns/pid"), []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_on_node = os.readlink(f"/proc/{process.pid}/ns/pid") == namespace
                if is_on_node and " ".join(process.cmdline()).startswith(prefix):
                    matches.append(process)
        return matches

    def forward_port(self, port, remote_node):
        """Forward this node's loopback `port` to that of `remote_node`, as `ssh -L` does."""
        listener = self.call_in_network(socket.create_server, ("127.0.0.1", port))

        def accept_connections():
            while True:
                local = listener.accept()[0]
                remote = remote_node.call_in_network(socket.create_connection, ("127.0.0.1", port))
                for pair in ((local, remote), (remote, local)):
                    Thread(target=_copy_stream, args=pair, daemon=True).start()

        Thread(target=accept_connections, daemon=True).start()

    def call_in_network(self, function, *arguments):
        """Call `function` on a thread in this node's network namespace. Its sockets stay in the namespace."""
        with (
            open(f"/proc/{self._init_process.pid}/ns/net") as namespace,
            ThreadPoolExecutor(1, initializer=os.setns, initargs=[namespace]) as pool,
        ):
            return pool.submit(function, *arguments).result()

    def simulate_failure(self):
        """Disconnect and kill the node like a reclaimed spot instance: peers see no closed connection."""
        _run_command(f"ip link set {self._link} down")
        self._unshare_process.kill()
        self._unshare_process.wait()


def _copy_stream(source, target):
    with suppress(OSError):
        while chunk := source.recv(65536):
            target.sendall(chunk)
        target.shutdown(socket.SHUT_WR)
