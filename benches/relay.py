"""Run a command on a link with a rate and a delay, without the kernel's netem.

usage: relay.py MEGABITS DELAY_MS HOSTS COMMAND...

It must run in a network namespace of its own, as `link.sh` arranges. Each host is a TUN device with
an address, and INTERFACES names them for the command. Packets between those addresses come through
this program, which holds each for as long as the link would. No packet is lost.
"""

import fcntl
import heapq
import itertools
import os
import select
import socket
import struct
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
# As on the loopback. Smaller packets would keep a core busy here.
MTU = 65535
SUBNET = "10.77.0"
SOURCE, DESTINATION = slice(12, 16), slice(16, 20)

# The settings that docs/links.md asks for on a link with delay.
TUNED_TCP = {
    "tcp_slow_start_after_idle": "0",
    "tcp_rmem": "4096 131072 67108864",
    "tcp_wmem": "4096 131072 67108864",
}


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


def configure(setting: str, value: str) -> None:
    Path("/proc/sys/net/ipv4", setting).write_text(value)


def make_hosts(names: list[str]) -> list[int]:
    """All packets between the hosts leave by the first device, and come back in by it."""
    ip("link set lo up")
    devices = []
    for host, name in enumerate(names):
        devices.append(os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
        fcntl.ioctl(
            devices[-1], TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI)
        )
        ip(f"address add {SUBNET}.{host + 1}/24 dev {name}")
        ip(f"link set {name} mtu {MTU} txqueuelen 10000 up")
    for host in range(len(names)):
        # A socket with no address of its own gets another host's.
        other = f"{SUBNET}.{2 if host == 0 else 1}"
        ip(f"route add {SUBNET}.{host + 1} dev {names[0]} src {other} table 100")
    # The kernel would deliver to its own addresses at once, so our table comes before that rule.
    ip("rule add pref 1 iif lo lookup 100")
    ip("rule add pref 2 lookup local")
    ip("rule delete pref 0")
    for scope in ("all", names[0]):
        configure(f"conf/{scope}/accept_local", "1")
        configure(f"conf/{scope}/rp_filter", "0")
    return devices


def relay(device: int, bytes_per_second: float, delay: float, stop: int) -> None:
    """Each host sends and receives at the rate. It ends when `stop` can be read."""
    held: list[tuple[float, int, bytes]] = []
    order = itertools.count()
    sent_by: dict[bytes, float] = defaultdict(float)
    received_by: dict[bytes, float] = defaultdict(float)
    while True:
        wait = max(0.0, held[0][0] - time.monotonic()) if held else None
        ready, _, _ = select.select([device, stop], [], [], wait)
        if stop in ready:
            return
        if device in ready:
            packet = os.read(device, MTU)
            source, destination = packet[SOURCE], packet[DESTINATION]
            duration = len(packet) / bytes_per_second
            start = max(time.monotonic(), sent_by[source])
            sent_by[source] = start + duration
            received_by[destination] = max(start + delay, received_by[destination]) + duration
            heapq.heappush(held, (received_by[destination], next(order), packet))
        while held and held[0][0] <= time.monotonic():
            os.write(device, heapq.heappop(held)[2])


def main() -> int:
    if len(sys.argv) < 5 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(__doc__)
    megabits, delay_ms, hosts, *command = sys.argv[1:]
    names = [f"link{host}" for host in range(int(hosts))]
    devices = make_hosts(names)
    if os.environ.get("STOCK_TCP") != "1":
        for setting, value in TUNED_TCP.items():
            configure(setting, value)
    with subprocess.Popen(command, env=os.environ | {"INTERFACES": " ".join(names)}) as child:
        relay(
            devices[0], float(megabits) * 1e6 / 8, float(delay_ms) / 1e3, os.pidfd_open(child.pid)
        )
    return child.returncode


if __name__ == "__main__":
    sys.exit(main())
