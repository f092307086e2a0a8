"""Can the target's GPUs and driver run the GPU code?"""

from collections.abc import Iterable, Iterator

from buildkit.audit.gpus import Gpus, capability, crosses_jetson, driver_need, runs_on
from buildkit.audit.report import Finding, finding
from buildkit.audit.subject import Subject
from buildkit.binary import CudaFacts
from buildkit.binary.gpu_code import DeviceCode
from buildkit.targets.cuda import driver_for_ptx
from buildkit.targets.versions import dotted


def gpu_code(subject: Subject) -> Iterator[Finding]:
    gpus = subject.target.gpus
    for binary in subject.native:
        if not (cuda := binary.elf.cuda):
            continue
        if cuda.unreadable:
            message = f"has GPU code that cannot be read: {cuda.unreadable}"
            yield finding("unreadable-gpu-code", binary.path, message)
        if cuda.code:
            for gpu in gpus.architectures:
                yield from _on_one_gpu(binary.path, cuda, gpu, gpus)


def driver(subject: Subject) -> Iterator[Finding]:
    gpus = subject.target.gpus
    for binary in subject.native if gpus.driver else ():
        if need := driver_need(binary.elf):
            message = (
                f"{need.reason}, which needs {need.driver}; {subject.target.name} has {gpus.driver}"
            )
            if need.driver.rules_out(gpus.driver):
                fix = f"upgrade the driver, or {subject.rebuild} and a CUDA older than {need.cuda}"
                yield finding("driver-too-old", binary.path, message, fix)
            elif not need.driver.is_known:
                yield _driver_in_doubt(binary.path, message, need.cuda)


def _driver_in_doubt(file: str, message: str, cuda: str) -> Finding:
    message += ", and buildkit does not know this release well enough to tell if that will do"
    fix = f"look up the driver in the release notes of CUDA {cuda}"
    return finding("driver-too-old", file, message, fix, severity="warning")


def _on_one_gpu(file: str, cuda: CudaFacts, gpu: int, gpus: Gpus) -> Iterator[Finding]:
    name = f"compute capability {capability(gpu)}"
    fix = f"rebuild with --compute {','.join(map(capability, gpus.architectures))}"
    usable = _usable(cuda.code, gpu)
    if not usable:
        message = f"has nothing that runs on {name}: only {cuda}"
        if any(crosses_jetson(piece, gpu) for piece in cuda.code):
            message += "; machine code does not cross between Jetson and other GPUs"
        yield finding("no-gpu-code", file, message, fix)
        return
    if all(piece.kind == "ptx" for piece in usable):
        oldest = min(usable, key=lambda piece: piece.toolkit)
        needed = driver_for_ptx(dotted(oldest.toolkit))
        message = f"has only PTX for {name}"
        if needed:
            message += f", from CUDA {dotted(oldest.toolkit)}, which needs {needed}"
        if needed and needed.rules_out(gpus.driver):
            message += f"; the target has {gpus.driver}"
            yield finding("driver-too-old", file, message, f"upgrade the driver, or {fix}")
        else:
            yield finding("ptx-only", file, f"{message}; compiling it delays the first use", fix)
            if needed and gpus.driver and not needed.is_known:
                message += f"; the target has {gpus.driver}"
                yield _driver_in_doubt(file, message, dotted(oldest.toolkit))
    lacking = sum(count for choice, count in cuda.fatbins.items() if not _usable(choice, gpu))
    if lacking and not _usable(cuda.relocatable_ptx, gpu):
        share = f"{lacking} of its {sum(cuda.fatbins.values())} fatbins"
        yield finding("partial-gpu-code", file, f"has nothing for {name} in {share}")


def _usable(code: Iterable[DeviceCode], gpu: int) -> list[DeviceCode]:
    return [piece for piece in code if runs_on(piece, gpu)]
