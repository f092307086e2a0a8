"""What nvcc, CMake's CUDA support and the CUDA runtime complain of."""

from buildkit.explain.pattern import ErrorPattern, Facts

# The last major version of CUDA that compiles for each generation that has been dropped.
_LAST_CUDA = {20: 8, 21: 8, 30: 10, 32: 10, 35: 11, 37: 11} | dict.fromkeys(range(50, 73), 12)


def _toolkit(facts: Facts) -> Facts:
    if facts["number"] == "101":
        why = "only CUDA 12.8 and 12.9 number Thor so, and CUDA 13 calls it 110"
        return {"why": why, "toolkit": "CUDA 12.9"}
    if last := _LAST_CUDA.get(int(facts["number"])):
        return {"why": f"CUDA {last + 1} dropped it", "toolkit": f"CUDA {last}"}
    return {"why": "it is newer than this toolkit", "toolkit": "a newer CUDA"}


PATTERNS = (
    ErrorPattern(
        "no-gpu-code",
        r"no kernel image is available for execution on the device",
        "the library holds no code for this GPU's compute capability",
        "rebuild with --compute, or CMAKE_CUDA_ARCHITECTURES, set to the capability that "
        "buildkit probe shows; buildkit audit lists the code that it has",
    ),
    ErrorPattern(
        "driver-too-old",
        r"the provided PTX was compiled with an unsupported toolchain",
        "the library has only PTX for this GPU, from a toolkit too new for the driver to compile",
        "upgrade the driver, or rebuild with --compute set to the GPU that buildkit probe shows",
    ),
    ErrorPattern(
        "driver-too-old",
        r"CUDA driver version is insufficient for CUDA runtime version",
        "NVIDIA's driver is missing, or older than the CUDA runtime in the library",
    ),
    ErrorPattern(
        "no-gpu-code",
        r"is not compatible with the current PyTorch installation|cudaErrorInvalidDeviceFunction"
        r"|(?:CUDA|kernel).{0,80}?: invalid device function",
        "the library holds no code for this GPU's compute capability",
        "install a build for this GPU, or rebuild with --compute set to what buildkit probe shows",
    ),
    ErrorPattern(
        "driver-too-old",
        r"NVIDIA driver on your system is too old|unsatisfied condition: cuda>="
        r"|fatal : Unsupported \.version \d",
        "NVIDIA's driver is older than the CUDA that the library or the image is built for",
    ),
    ErrorPattern(
        "driver-library",
        r"Driver/library version mismatch|unsupported display driver / cuda driver combination"
        r"|forward compatibility was attempted on non supported",
        "NVIDIA's libraries are not of the kernel module's version, as after an upgrade",
        "restart the machine, and take any other libcuda (such as cuda/compat) off LD_LIBRARY_PATH",
    ),
    ErrorPattern(
        "driver-library",
        "no CUDA-capable device is detected|Found no NVIDIA driver on your system",
        "this process sees no GPU",
        "check nvidia-smi and CUDA_VISIBLE_DEVICES; in Docker, pass --gpus all",
    ),
    ErrorPattern(
        "build-setup",
        r"The detected CUDA version \((?P<found>[\d.]+)\) mismatches the version that was used",
        "the toolkit is CUDA {found}, and PyTorch was built with another",
        "set CUDA_HOME to a toolkit of the version in torch.version.cuda",
    ),
    ErrorPattern(
        "gpu-architecture",
        r"Unsupported gpu architecture '(?P<name>(?:compute|sm)_(?P<number>\d{2,3})[af]?)'",
        "nvcc cannot compile for {name}: {why}",
        "take {name} out of CMAKE_CUDA_ARCHITECTURES and any fixed -gencode flags, "
        "or use {toolkit}; buildkit's --compute replaces those flags and picks the toolkit",
        derive=_toolkit,
    ),
    ErrorPattern(
        "gpu-architecture",
        r"Unknown CUDA Architecture Name (?P<name>[\w.,+]+)",
        "CMake's FindCUDA does not understand the architecture {name}",
        "write capabilities with a dot and separate them with spaces, as in -DCOMPUTE='7.0 8.6'; "
        "buildkit build libnd4j --compute takes any spelling",
    ),
    ErrorPattern(
        "cuda-host-compiler",
        r"unsupported GNU version! gcc versions later than (?P<newest>\d+(?:\.\d+)?) are not",
        "nvcc took a GCC newer than {newest}, the last that it supports",
        "pass -DCMAKE_CUDA_HOST_COMPILER=g++-{newest}; nvcc ignores CC and CXX. "
        "With --compute, buildkit picks a compiler that fits",
    ),
    ErrorPattern(
        "cuda-host-compiler",
        r"unsupported GNU version! gcc (?P<refused>\d+\.\d+) and up are not",
        "nvcc took a GCC of {refused} or later, which it does not support",
    ),
    ErrorPattern(
        "cuda-host-compiler",
        r"'__is_nothrow_new_constructible' is not a function",
        "nvcc cannot read GCC 14's headers as C++11",
        "pass -D CMAKE_CUDA_STANDARD=14",
    ),
    ErrorPattern(
        "build-setup",
        r"No CMAKE_CUDA_COMPILER could be found|Failed to find nvcc"
        "|CUDA_HOME environment variable is not set",
        "the build cannot find nvcc",
        "set CMAKE_CUDA_COMPILER, and for older projects CUDA_TOOLKIT_ROOT_DIR or CUDA_HOME; "
        "with --compute, buildkit fetches a toolkit and sets both",
    ),
)
