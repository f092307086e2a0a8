"""Compute capabilities: from what people type to what compilers take."""

import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace

from buildkit.core import process
from buildkit.core.errors import InputError, UnavailableError
from buildkit.targets import gpu_names
from buildkit.targets.gpu_names import ARCHITECTURES, BRANDS, is_detail

NATIVE = "native"
NONE = "none"

# Nobody who types 13 means 1.3, there was no 4, and a bare 930 is a GeForce.
_NUMBER = re.compile(r"(?![2-9]\d\d)(?:sm|compute)?(?!1\d$|4)([1-9]\d?)\.?(\d)([af]?)", re.ASCII)
# What hangs on a model by a hyphen is its memory, its board or a vGPU's share: H100-80, A30-1-6C.
_TAIL = re.compile(
    r"\b((?!sm|compute)[a-z]+\d+[a-z]*|\d{4}d?|ada|dc|nvl|pcie|sxm)((?:-\d{1,3}[a-z]*\b(?!\.))+)"
)
_RESPELLINGS = (
    (r"-real\b|(?<=gb)-h\b|\bd-series\b", ""),  # 86-real, V100-32GB-H, Matrox D-Series
    (r"(ada[\s-]*)?lovelace|(?<=\d)ada", " ada"),
    (r"(?<=\d)blackwell", " blackwell"),
    (r"(?<=\d)\s+(?=gi?b\b(?![\s-]*(10|[23]00)\b))", ""),  # 80 GB, but not 90 GB 200
    (r"\s*\+\s*", " +"),
)
_LONGEST_NAME = 5  # words


@dataclass(frozen=True, order=True)
class Compute:
    major: int
    minor: int
    variant: str = ""
    """`a` for features of this one chip, `f` for those of its family."""
    ptx: bool = False

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.variant}{'+PTX' if self.ptx else ''}"

    @property
    def digits(self) -> str:
        return f"{self.major}{self.minor}{self.variant}"

    @property
    def cmake(self) -> str:
        """An entry of CMAKE_CUDA_ARCHITECTURES, where a bare number means PTX as well."""
        return self.digits if self.ptx else f"{self.digits}-real"


@dataclass
class _Mention:
    """A number, a model or `native`, with the words around it."""

    model: str
    details: list[str]
    ptx: bool = False

    def takes(self, detail: str) -> bool:
        """Whether a word that follows belongs to this GPU, and not to the next."""
        if detail not in ARCHITECTURES:
            return detail not in BRANDS
        fits = any(each in ARCHITECTURES[detail] for each in _candidates(self.model))
        return fits and not any(each in ARCHITECTURES for each in self.details)


def parse_compute(texts: str | Iterable[str]) -> tuple[Compute, ...]:
    """Each capability once, oldest first. `none` gives none, and `native` this machine's."""
    text = str(texts) if isinstance(texts, str | int | float) else ",".join(map(str, texts))
    if text.strip().lower() == NONE:
        return ()
    found = [each for item in re.split("[,;]", text) for each in _parse_item(item.strip())]
    if not found:
        raise _not_understood(text)
    with_ptx = {each.digits for each in found if each.ptx}
    return tuple(sorted({each for each in found if each.ptx or each.digits not in with_ptx}))


def _parse_item(item: str) -> list[Compute]:
    return [
        replace(each, ptx=mention.ptx)
        for mention in _mentions(item)
        for each in _resolve(item, mention)
    ]


def _resolve(item: str, mention: _Mention) -> list[Compute]:
    if (model := mention.model) == NATIVE:
        return _of_this_machine()
    major, minor = gpu_names.settle(item, model, _candidates(model), mention.details).split(".")
    number = _NUMBER.fullmatch(model)
    return [Compute(int(major), int(minor), number[3] if number else "")]


def _mentions(item: str) -> list[_Mention]:
    """Spaces separate capabilities, but also the words of a name."""
    words = _words(item)
    mentions: list[_Mention] = []
    waiting: list[str] = []
    while words:
        length = 1
        if words[0] == "+ptx" and mentions:
            mentions[-1].ptx = True
        elif is_detail(words[0]):
            follows = mentions and not waiting and mentions[-1].takes(words[0])
            (mentions[-1].details if follows else waiting).append(words[0])
        elif length := _length_of_name(words):
            mentions.append(
                _Mention(_model(words[:length]), [*waiting, *filter(is_detail, words[:length])])
            )
            waiting = []
        else:
            raise _not_understood(item)
        words = words[length:]
    if mentions:
        mentions[-1].details += waiting
    elif alone := next((word for word in waiting if word in ARCHITECTURES), None):
        raise InputError(
            f"'{item}' names an architecture, and no GPU.",
            f"Give the model, or its capability: {' or '.join(ARCHITECTURES[alone])}.",
        )
    return mentions


def _words(item: str) -> list[str]:
    spelled = re.sub(r"\b(sm|compute)_", r"\1", item.lower()).replace("_", "-")
    for pattern, replacement in _RESPELLINGS:
        spelled = re.sub(pattern, replacement, spelled)
    spelled = _TAIL.sub(lambda match: match[1] + match[2].replace("-", " #"), spelled)
    return re.findall(r"[^\s()-]+", spelled)


def _length_of_name(words: list[str]) -> int:
    """How many of the first words name one GPU. The longest reading wins: RTX 3050 A."""
    for length in range(min(_LONGEST_NAME, len(words)), 1, -1):
        if not is_detail(words[length - 1]) and gpu_names.capabilities_of(_model(words[:length])):
            return length
    return int(words[0] == NATIVE or bool(_candidates(words[0])))


def _model(words: list[str]) -> str:
    return "".join(word for word in words if not is_detail(word))


def _candidates(model: str) -> list[str]:
    number = _NUMBER.fullmatch(model)
    return [f"{number[1]}.{number[2]}"] if number else gpu_names.capabilities_of(model)


def _of_this_machine() -> list[Compute]:
    cure = "Name the target's GPUs instead, as in --compute 8.6; 'buildkit probe' there shows them."
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    if not (program := shutil.which(query[0])):
        raise UnavailableError("'native' needs a GPU in this machine; it has no nvidia-smi.", cure)
    answer = process.run([program, *query[1:]], timeout=60)
    found = re.findall(r"^\s*(\d+)\.(\d)\s*$", answer.output, re.MULTILINE)
    if not (answer.ok and found):
        raise UnavailableError(f"nvidia-smi names no GPU for 'native': {answer.tail(1)}", cure)
    return [Compute(int(major), int(minor)) for major, minor in found]


def _not_understood(text: str) -> InputError:
    return InputError(
        f"'{text.strip()}' is not a compute capability or a known GPU.",
        "Write it like 8.6, 86, sm_86, 8.6+PTX, 9.0a, A100, 'RTX 3090', native or none.",
    )
