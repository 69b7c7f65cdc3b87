"""Run a command on a link with a rate and a delay, without the kernel's netem.

usage: relay.py WIRE MEGABITS DELAY_MS HOSTS COMMAND...

It must run in a network namespace of its own, as `link.sh` arranges. Each host is a TUN device with
an address, and INTERFACES and ADDRESSES name them for the command. Packets between those addresses
come through the program WIRE, which holds each for as long as the link would. MTU sets their size,
LOSS the percentage that is lost, and QUEUE_MS how long a sender's queue is.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
# The default is that of the loopback. Real packets keep most of a core busy at a gigabit.
MTU = int(os.environ.get("MTU", "65535"))
SUBNET = "10.77.0"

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
        devices.append(os.open("/dev/net/tun", os.O_RDWR))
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


def main() -> int:
    if len(sys.argv) < 6 or [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit(__doc__)
    wire, megabits, delay_ms, hosts, *command = sys.argv[1:]
    names = [f"link{host}" for host in range(int(hosts))]
    devices = make_hosts(names)
    if os.environ.get("STOCK_TCP") != "1":
        for setting, value in TUNED_TCP.items():
            configure(setting, value)
    addresses = (f"{SUBNET}.{host + 1}" for host in range(len(names)))
    environment = os.environ | {"INTERFACES": " ".join(names), "ADDRESSES": " ".join(addresses)}
    losses = [os.environ.get("LOSS", "0"), os.environ.get("QUEUE_MS", "inf")]
    with subprocess.Popen([wire, megabits, delay_ms, *losses], stdin=devices[0]) as link:
        try:
            return subprocess.run(command, env=environment, check=False).returncode
        finally:
            link.kill()


if __name__ == "__main__":
    sys.exit(main())
