"""The command line where the kernel refuses namespaces."""

import subprocess
import sys

# The same refusals as in Docker's default seccomp profile.
WITHOUT_NAMESPACES = """
import errno, os, sys
import pyseccomp as seccomp
CLONE3, CLONE_NEWNS, CLONE_NEWUSER = 435, 0x20000, 0x10000000
rules = seccomp.SyscallFilter(seccomp.ALLOW)
for call in ("unshare", "setns", "mount", "pivot_root"):
    rules.add_rule(seccomp.ERRNO(errno.EPERM), call)
rules.add_rule(seccomp.ERRNO(errno.ENOSYS), CLONE3)
for flag in (CLONE_NEWNS, CLONE_NEWUSER):
    is_set = seccomp.Arg(0, seccomp.MASKED_EQ, flag, flag)
    rules.add_rule(seccomp.ERRNO(errno.EPERM), "clone", is_set)
rules.load()
os.execv(sys.executable, [sys.executable, "-m", "buildkit", *sys.argv[1:]])
"""


def confined_cli(*arguments, cwd=None):
    command = [sys.executable, "-c", WITHOUT_NAMESPACES, *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)
