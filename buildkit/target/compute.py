"""Compute capabilities: from what people type to what compilers take."""

import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass

from buildkit.core import process
from buildkit.core.errors import InputError, UnavailableError

NATIVE = "native"
NONE = "none"

_NAMES = {
    "3.5": "k20x?[mc]? k40[mc]?",
    "3.7": "k80",
    "5.0": "m10 gtx750",
    "5.2": "m4 m40 m60 gtx9[5-8]0",
    "6.0": "p100 gp100",
    "6.1": "p4 p40 p[2456]000 gtx10[5-8]0 titanxp",
    "7.0": "v100s? gv100 titanv",
    "7.5": "t4g? gtx16[3-6]0 rtx20[6-8]0 titanrtx rtx[4568]000",
    "8.0": "a100 a800 a30",
    "8.6": "a2 a10g? a16 a40 rtx30[5-9]0 (rtx)?a(2000|4000|4500|5000|5500|6000)",
    "8.7": "(jetson)?(agx)?orin",
    "8.9": "l4 l20 l40s? rtx40[5-9]0 rtx[2456][05]00ada",
    "9.0": "h100 h200 h800 h20 gh200",
    "10.0": "b100 b200 gb200",
    "10.3": "b300 gb300",
    "12.0": "rtx50[5-9]0 rtxpro[2456][05]00",
    "12.1": "gb10 dgxspark",
}
# Nobody who types 13 means 1.3, and there was no 4.
_NUMBER = re.compile(r"(?:sm_?|compute_)?(?!1\d$|4)([1-9]\d?)\.?(\d)([af]?)", re.ASCII)
# Words of a product's name that do not change its capability.
_DECORATION = re.compile(
    r"nvidia|geforce|tesla|quadro|ti|super|laptop|gpu|generation|blackwell|server|workstation|max"
    r"|edition|pcie|sxm\d?|nvl|hbm\de?|\d+gb|\d*q"
)
_LONGEST_NAME = 3  # words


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


def parse_compute(texts: str | Iterable[str]) -> tuple[Compute, ...]:
    """Each capability once, oldest first. `none` gives none, and `native` this machine's."""
    text = str(texts) if isinstance(texts, str | int | float) else ",".join(map(str, texts))
    if text.strip().lower() == NONE:
        return ()
    found = [each for item in re.split("[,;]", text) for each in _parse_item(item)]
    if not found:
        raise _not_understood(text)
    with_ptx = {each.digits for each in found if each.ptx}
    return tuple(sorted({each for each in found if each.ptx or each.digits not in with_ptx}))


def _parse_item(item: str) -> list[Compute]:
    """Spaces separate capabilities, but also the words of a name."""
    spelled = re.sub(r"-real\b", "", item.lower()).replace("+", " +")
    words = re.split(r"[\s-]+", re.sub(r"\+\s+", "+", spelled))
    words = [word for word in words if word and not _DECORATION.fullmatch(word)]
    found: list[Compute] = []
    latest: list[Compute] = []
    while words:
        if words[0] == "+ptx" and latest:
            found += [Compute(each.major, each.minor, each.variant, ptx=True) for each in latest]
            words = words[1:]
            continue
        for length in range(min(_LONGEST_NAME, len(words)), 0, -1):
            if latest := _lookup(words[:length]):
                found, words = found + latest, words[length:]
                break
        else:
            raise _not_understood(item)
    return found


def _lookup(words: list[str]) -> list[Compute]:
    if words == [NATIVE]:
        return _of_this_machine()
    if len(words) == 1 and (number := _NUMBER.fullmatch(words[0])):
        return [Compute(int(number[1]), int(number[2]), number[3])]
    for capability, names in _NAMES.items():
        if re.fullmatch(f"({names.replace(' ', '|')})(ti)?", "".join(words)):
            return _lookup([capability])
    return []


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
