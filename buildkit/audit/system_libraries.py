"""What real systems make of the libraries that a manylinux tag allows."""

# Debian's package for each that slim images, such as python:slim and AWS Lambda's, may lack.
SELDOM_INSTALLED = {
    "libGL.so.1": "libgl1",
    "libICE.so.6": "libice6",
    "libSM.so.6": "libsm6",
    "libX11.so.6": "libx11-6",
    "libXext.so.6": "libxext6",
    "libXrender.so.1": "libxrender1",
    "libatomic.so.1": "libatomic1",
    "libexpat.so.1": "libexpat1",
    "libglib-2.0.so.0": "libglib2.0-0",
    "libgobject-2.0.so.0": "libglib2.0-0",
    "libgthread-2.0.so.0": "libglib2.0-0",
}

# How to get each library that old systems all had, and recent ones have split off or dropped.
SPLIT_OFF = {
    "libnsl.so.1": "dnf install libnsl",
    "libcrypt.so.1": "dnf install libxcrypt-compat",
    **dict.fromkeys(
        ("libncurses.so.5", "libncursesw.so.5", "libpanelw.so.5", "libtinfo.so.5"),
        "dnf install ncurses-compat-libs",
    ),
    **dict.fromkeys(("libssl.so.1.1", "libcrypto.so.1.1"), "dnf install compat-openssl11"),
}

_X11 = ("libX11.so.6", "libXext.so.6", "libXrender.so.1", "libGL.so.1")
_GLIB = ("libglib-2.0.so.0", "libgobject-2.0.so.0", "libgthread-2.0.so.0")
# The allowed libraries that cannot be installed without each of these: they link to it, or
# come in one package with it. Those whose soname varies, such as libffi, cannot be counted on.
BROUGHT_BY = {
    "libxcb.so.1": _X11,
    "libXau.so.6": _X11,
    "libGLX.so.0": ("libGL.so.1",),
    "libGLdispatch.so.0": ("libGL.so.1",),
    "libuuid.so.1": ("libSM.so.6",),
    "libgio-2.0.so.0": _GLIB,
    "libgmodule-2.0.so.0": _GLIB,
}
