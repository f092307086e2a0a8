"""Why a machine forbids namespaces, and how to allow them."""

from pathlib import Path

from buildkit.core.files import text_if_readable

_DOCKER = "--security-opt seccomp=unconfined --security-opt apparmor=unconfined"
_UNMASK = "--security-opt systempaths=unconfined (Podman: --security-opt unmask=ALL)"
# Each kernel setting, with the value that forbids them and one that allows them.
_SETTINGS = {
    "user.max_user_namespaces": ("0", "15000"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
}


def cure_for(refusal: str, proc: Path = Path("/proc")) -> str:
    """One line for each obstacle, since a container has its host's too."""
    if "mount proc" in refusal:  # it got its namespaces, so nothing else is in the way
        return f"The container masks parts of /proc. Start it with {_UNMASK}."
    cures = []
    if "Seccomp:\t2" in text_if_readable(proc / "self/status"):
        cures.append(f"A seccomp filter is in force. Start a container with {_DOCKER} {_UNMASK}.")
    for name, (forbids, allows) in _SETTINGS.items():
        if text_if_readable(proc / "sys" / name.replace(".", "/")) == forbids:
            cures.append(f"{name} is {forbids}. On the host, run: sudo sysctl -w {name}={allows}")
            if "apparmor" in name:
                cures.append("Or install bubblewrap, with an AppArmor profile that allows userns.")
    if cures:
        return "\n".join(cures)
    if "ENOSPC" in refusal:
        return "On the host, raise user.max_user_namespaces and its like with sysctl."
    return f"Run outside any chroot, or start a container with {_DOCKER} {_UNMASK}."
