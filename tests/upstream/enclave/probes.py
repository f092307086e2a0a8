"""Try what programs commonly do, and print the outcome of each as JSON."""

import asyncio
import concurrent.futures
import ctypes
import errno
import fcntl
import getpass
import json
import locale
import logging.handlers
import mmap
import multiprocessing.shared_memory
import os
import pwd
import resource
import select
import shutil
import signal
import socket
import sqlite3
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import uuid
import zoneinfo
from pathlib import Path


def new_file():
    handle, name = tempfile.mkstemp()
    os.write(handle, bytes(8192))
    os.close(handle)
    return name


def opened():
    return os.open(new_file(), os.O_RDWR)


def free_name():
    return f"/tmp/{uuid.uuid4()}"


def counts_only_work(clock):
    before = clock()
    time.sleep(0.3)
    return clock() - before < 0.15


def forked(action):
    if not (child := os.fork()):
        action()
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def child_shares_tmp():
    name = free_name()
    subprocess.run([sys.executable, "-c", f"open({name!r}, 'w')"], check=True)
    return os.path.exists(name)


def shared_map_crosses_fork():
    shared = mmap.mmap(-1, 8)
    forked(lambda: shared.write(b"x"))
    return shared[:1] == b"x"


def mapped_write_reaches_file():
    name = new_file()
    with mmap.mmap(os.open(name, os.O_RDWR), 0) as view:
        view[:1] = b"x"
    return Path(name).read_bytes()[:1] == b"x"


def connects(family, address):
    with socket.socket(family) as server, socket.socket(family) as client:
        server.bind(address)
        server.listen()
        client.connect(server.getsockname())
        client.sendall(b"x")
        return server.accept()[0].recv(1) == b"x"


def socket_option(level, name, value=1):
    with socket.socket() as plain:
        plain.setsockopt(level, name, value)


def database(mode):
    with sqlite3.connect(free_name()) as connection:
        connection.execute(f"pragma journal_mode={mode}")
        connection.execute("create table t (a)")


def alarm_rings():
    rang = threading.Event()
    signal.signal(signal.SIGALRM, lambda *_: rang.set())
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    time.sleep(0.3)
    return rang.is_set()


def process_runs(method):
    child = multiprocessing.get_context(method).Process(target=int)
    child.start()
    child.join()
    return child.exitcode == 0


async def child_of_event_loop():
    return await (await asyncio.create_subprocess_exec(sys.executable, "-c", "")).wait() == 0


def read(name):
    return bool(Path(name).read_bytes())


FILES = """
    /proc/cpuinfo /proc/meminfo /proc/stat /proc/loadavg /proc/uptime /proc/mounts /proc/version
    /proc/self/statm /proc/self/status /proc/self/stat /proc/self/maps /proc/self/smaps
    /proc/self/cgroup /proc/self/comm /proc/self/environ /proc/self/cmdline
    /proc/sys/kernel/pid_max /sys/fs/cgroup/cpu.max /sys/devices/system/cpu/online
    /sys/devices/system/cpu/possible /sys/devices/system/cpu/cpu0/topology/core_id
    /sys/devices/system/cpu/cpu0/topology/thread_siblings_list /sys/devices/system/node/online
    /sys/devices/system/cpu/cpu0/cache/index0/size /sys/devices/system/cpu/isolated
    /sys/devices/system/node/node0/cpumap /sys/devices/system/node/node0/cpulist /etc/hosts
"""
PROBES = {
    **{name: lambda name=name: read(name) for name in FILES.split()},
    "own /proc folder": lambda: read(f"/proc/{os.getpid()}/statm"),
    "VmRSS": lambda: "VmRSS" in Path("/proc/self/status").read_text(),
    "MemAvailable": lambda: "MemAvailable" in Path("/proc/meminfo").read_text(),
    "threads listed": lambda: bool(os.listdir("/proc/self/task")),
    "/dev/shm": lambda: os.path.exists("/dev/shm"),
    "/dev/full": lambda: os.path.exists("/dev/full"),
    "getrusage": lambda: bool(resource.getrusage(resource.RUSAGE_SELF)),
    "process_time": lambda: counts_only_work(time.process_time),
    "thread_time": lambda: counts_only_work(time.thread_time),
    "getloadavg": lambda: bool(os.getloadavg()),
    "cpu_count": lambda: os.cpu_count() >= len(os.sched_getaffinity(0)) > 0,
    "physical pages": lambda: os.sysconf("SC_PHYS_PAGES") > 0,
    "uname": lambda: os.uname().sysname,
    "getuser": lambda: bool(getpass.getuser()),
    "getpwuid": lambda: bool(pwd.getpwuid(os.getuid())),
    "home": lambda: Path.home().is_dir(),
    "locale": lambda: bool(locale.setlocale(locale.LC_ALL, "")),
    "zoneinfo": lambda: bool(zoneinfo.ZoneInfo("Europe/Paris")),
    "fork": lambda: forked(int),
    "subprocess": lambda: subprocess.run([sys.executable, "-c", "exit(5)"]).returncode,
    "a shell": lambda: os.system("true") == 0,
    "asyncio's subprocess": lambda: asyncio.run(child_of_event_loop()),
    "a child shares /tmp": child_shares_tmp,
    "a shared map crosses fork": shared_map_crosses_fork,
    "thread pool": lambda: concurrent.futures.ThreadPoolExecutor().submit(int, "7").result(),
    "multiprocessing.Lock": lambda: bool(multiprocessing.Lock()),
    "multiprocessing.Pipe": lambda: bool(multiprocessing.Pipe()),
    "multiprocessing by fork": lambda: process_runs("fork"),
    "multiprocessing by spawn": lambda: process_runs("spawn"),
    "SharedMemory": lambda: multiprocessing.shared_memory.SharedMemory(None, True, 8).unlink(),
    "copyfile": lambda: bool(shutil.copyfile(new_file(), free_name())),
    "copy": lambda: bool(shutil.copy(new_file(), free_name())),
    "copy2": lambda: bool(shutil.copy2(new_file(), free_name())),
    "touch": lambda: Path(new_file()).touch(),
    "rename": lambda: os.replace(new_file(), new_file()),
    "rename a folder": lambda: os.rename(tempfile.mkdtemp(), free_name()),
    "rmtree": lambda: shutil.rmtree(tempfile.mkdtemp()),
    "TemporaryFile": lambda: tempfile.TemporaryFile().close(),
    "symlink": lambda: os.symlink(new_file(), free_name()),
    "link": lambda: os.link(new_file(), free_name()),
    "mkfifo": lambda: os.mkfifo(free_name()),
    "flock": lambda: fcntl.flock(opened(), fcntl.LOCK_EX),
    "lockf": lambda: fcntl.lockf(opened(), fcntl.LOCK_EX),
    "fsync": lambda: os.fsync(opened()),
    "disk_usage": lambda: shutil.disk_usage("/tmp").free > 0,
    "write in the working folder": lambda: Path("written").write_text("x"),
    "write beside the script": lambda: Path(__file__).with_name("beside").write_text("x"),
    "a folder beside the script": lambda: Path(__file__).with_name("folder").mkdir(),
    "change the script": lambda: os.close(os.open(__file__, os.O_WRONLY)),
    "a mapped write reaches the file": mapped_write_reaches_file,
    "mmap.resize": lambda: mmap.mmap(-1, 4096, mmap.MAP_PRIVATE).resize(8192),
    "madvise DONTNEED": lambda: mmap.mmap(-1, 4096, mmap.MAP_PRIVATE).madvise(mmap.MADV_DONTNEED),
    "madvise DONTFORK": lambda: mmap.mmap(-1, 4096, mmap.MAP_PRIVATE).madvise(mmap.MADV_DONTFORK),
    "memfd": lambda: os.memfd_create("x") > 0,
    "eventfd": lambda: os.eventfd(0) > 0,
    "epoll": lambda: select.epoll().close(),
    "pidfd": lambda: os.pidfd_open(os.getpid()) > 0,
    "prctl": lambda: ctypes.CDLL(None).prctl(15, b"name", 0, 0, 0),
    "openpty": lambda: bool(os.openpty()),
    "itimer": alarm_rings,
    "sqlite": lambda: database("delete"),
    "sqlite with WAL": lambda: database("wal"),
    "rotating log": lambda: logging.handlers.RotatingFileHandler(
        new_file(), "a", 1, 1
    ).doRollover(),
    "localhost": lambda: socket.gethostbyname("localhost"),
    "own host name": lambda: socket.gethostbyname(socket.gethostname()),
    "service names": lambda: socket.getservbyname("https"),
    "TCP": lambda: connects(socket.AF_INET, ("127.0.0.1", 0)),
    "Unix socket": lambda: connects(socket.AF_UNIX, free_name()),
    "Unix datagrams": lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).close(),
    "netlink": lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW).close(),
    "SO_REUSEPORT": lambda: socket_option(socket.SOL_SOCKET, socket.SO_REUSEPORT),
    "TCP_NODELAY": lambda: socket_option(socket.IPPROTO_TCP, socket.TCP_NODELAY),
    "TCP_KEEPIDLE": lambda: socket_option(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 9),
    "CA certificates": lambda: ssl.create_default_context().cert_store_stats()["x509_ca"] > 50,
    "900 open files": lambda: [os.close(each) for each in [os.dup(1) for _ in range(950)]] and True,
}


def outcome(probe):
    try:
        return probe()
    except OSError as error:
        return errno.errorcode.get(error.errno, type(error).__name__)
    except Exception as error:
        return type(error).__name__


if __name__ == "__main__":
    print(json.dumps({name: outcome(probe) for name, probe in PROBES.items()}))
