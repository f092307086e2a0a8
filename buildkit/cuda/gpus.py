"""Compute capabilities: from what people type to what compilers take.

NVIDIA's product names, and the compute capability of each.
"""

import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from buildkit.core import process
from buildkit.core.errors import InputError, UnavailableError

# Models in lower case, with no spaces and no details. One in two rows is ambiguous.
_MODELS = {
    "2.1": "gt(630|640|730)",
    "3.0": """k8 k10 k340 k520 k600 k2000d? k4[02]00 k5000 k(500|[1-5][01]00)m
        gt(630|640|730|740) gtx(645|6[5-9]0|7[67]0) gtx(6[68]0|7[678]0|7[67]5|8[678]0)m""",
    "3.2": "tegrak1 (jetson)?tk1",
    "3.5": """k20x?[cms]? k40([cmst]|st)? k5200 k6000 k[56]10m gt(63[05]|640|7[123]0) 9[12]0m
        gtx780 gtxtitan (gtx)?titan(black|z)""",
    "3.7": "k80",
    "5.0": """m10 k620m? k1200 k2200m? m([56]00|[12]000)m m[56]20 m1200 nvs810 mx1[13]0
        [89](30|40|45)[am] 9[234]0mx gtx7(45|50) gtx(850|860|950|960)[am]""",
    "5.2": """m4 m6 m40 m60 m[2456]000 m2200 m5500 m[345]000(m|se) gtx9[5-8]0 gtx9(65|70|80)m
        (gtx)?titanx""",
    "5.3": "tegrax1 (jetson)?tx1 jetsonnano",
    "6.0": "p100[cx]? gp100",
    "6.1": """p4 p6 p40 p[456]00 p[56]20 p[1-6]000 p[2-5]200 p10[246] mx[23][35]0 mx150
        gt10[13]0 gtx10[5-8]0 titanx (gtx)?titanxp d14[58]0""",
    "6.2": "tegrax2 (jetson)?tx2(i|nx)?",
    "7.0": "v100(s|l|x|dx?)? gv100 titanv pg50[03]",
    "7.2": "(jetson|tegra)?(agx)?xavier(agx|nx)?",
    "7.5": """t4g? t400e? t5[05]0 t600 t1[02]00 t2000 mx[45]50 gtx16[3-6]0 rtx20[6-8]0 titanrtx
        rtx[3-68]000 rtx[68]000p cmp[345]0hx d24[58]0 dgxdisplay""",
    "8.0": "a[18]00d?x? ax800 a30x? pg50[69] cmp170hx",
    "8.6": """a2 a10[gm]? a16 a40 mx570a? rtx2050 rtx30[5-9]0 cmp[79]0hx
        (rtx)?a([45]00|[1-6]000|[45]500|4000h)""",
    "8.7": "(jetson|tegra)?(agx)?orin(agx|nano|nx)?",
    "8.9": "l2 l4 l20 l40[gs]? rtx3050a rtx40[5-9]0d? rtx(500|[1-6][05]00|2000e|5880)",
    "9.0": "h[18]00(l|x[lms])? h200?x? gh200l?",
    "10.0": "b100 b200x? gb200 drivep2021",
    "10.3": "b300x? gb300",
    "11.0": "(jetson|tegra)?(agx)?thor jetsont[45]000",
    "12.0": """rtx50[5-9]0(d|dv2)? rtx(500|[1-6]000|[2456]500) rtx(pro)?6000d
        (rtx)?pro(500|[1-6][05]00) rtx(500|[1-6][05]00)pro""",
    "12.1": "gb10 dgxspark",
}
ARCHITECTURES = {
    "kepler": ("3.0", "3.2", "3.5", "3.7"),
    "maxwell": ("5.0", "5.2", "5.3"),
    "pascal": ("6.0", "6.1", "6.2"),
    "volta": ("7.0", "7.2"),
    "turing": ("7.5",),
    "ampere": ("8.0", "8.6", "8.7"),
    "ada": ("8.9",),
    "hopper": ("9.0",),
    "blackwell": ("10.0", "10.1", "10.3", "11.0", "12.0", "12.1"),
}
BRANDS = ("nvidia", "geforce", "grid", "matrox", "quadro", "tesla")
# Gigabytes: 80GB, a vGPU's 24Q, or a number that hung on a hyphen, which `#` marks.
_SIZE = re.compile(r"#(\d+)[a-z]*|(\d+)(?:gi?b?|q)")
_PACKAGING = re.compile(
    r"ac|active|collectors|design|dgxs|fhhl|gpu|grace|hbm\de?|jhh|lc|ls|max|maxq|mig|mobile|nvgpu"
    r"|nvl\d*|oem|pcie|q|special|super|sxm\d?|ti|with|\dg\.\d+gb"
)
# Ada and Blackwell use these Quadros' numbers again, on cards with more gigabytes.
_QUADRO_MEMORY = {"rtx4000": 8, "rtx5000": 16, "rtx6000": 24}
_NEVER_ON_A_QUADRO = (
    "dc",
    "edition",
    "embedded",
    "generation",
    "laptop",
    "server",
    "sff",
    "workstation",
)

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


def is_detail(word: str) -> bool:
    """Whether a word only says more about a model, as `Tesla`, `80GB` and `Ada` do."""
    known = word in (*ARCHITECTURES, *BRANDS, *_NEVER_ON_A_QUADRO)
    return known or bool(_SIZE.fullmatch(word) or _PACKAGING.fullmatch(word))


def capabilities_of(model: str) -> list[str]:
    return [
        capability
        for capability, models in _MODELS.items()
        if re.fullmatch(f"(dgx|hgx)?({'|'.join(models.split())})(ti)?", model)
    ]


def settle(typed: str, model: str, candidates: Sequence[str], details: Sequence[str]) -> str:
    """The one capability, of those that a model may have, that its details allow."""
    for word in details:
        allowed = ARCHITECTURES.get(word, candidates)
        if not (candidates := [each for each in candidates if each in allowed]):
            raise InputError(
                f"'{typed}' is not a known GPU of the {word.title()} architecture.",
                f"Give the capability instead; {word.title()} has {', '.join(allowed)}.",
            )
    if len(candidates) == 1:
        return candidates[0]
    if "7.5" in candidates and _is_the_quadro(model, details):
        return "7.5"
    raise InputError(
        f"'{typed}' is ambiguous: it may be compute capability {' or '.join(candidates)}.",
        "Give the number, which 'buildkit probe' shows on the target.",
    )


def _is_the_quadro(model: str, details: Sequence[str]) -> bool:
    """A bare `RTX 6000` is the first card of that name, unless something points to a later one."""
    if "quadro" in details:
        return True
    sizes = [int(size[1] or size[2]) for word in details if (size := _SIZE.fullmatch(word))]
    signs = (*_NEVER_ON_A_QUADRO, "max", "maxq") if model == "rtx6000" else _NEVER_ON_A_QUADRO
    is_later = any(word in signs for word in details)
    return not is_later and max(sizes, default=1) <= _QUADRO_MEMORY.get(model, 0)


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
    major, minor = settle(item, model, _candidates(model), mention.details).split(".")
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
        if not is_detail(words[length - 1]) and capabilities_of(_model(words[:length])):
            return length
    return int(words[0] == NATIVE or bool(_candidates(words[0])))


def _model(words: list[str]) -> str:
    return "".join(word for word in words if not is_detail(word))


def _candidates(model: str) -> list[str]:
    number = _NUMBER.fullmatch(model)
    return [f"{number[1]}.{number[2]}"] if number else capabilities_of(model)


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
