"""Parse GPU names and numbers, as people type them, into compute capabilities.

The product names are in gpus.toml.
"""

import re
import shutil
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildkit.core import process
from buildkit.core.errors import InputError, UnavailableError

_TABLES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
_MODELS: dict[str, list[str]] = _TABLES["models"]
_ARCHITECTURES: dict[str, list[str]] = _TABLES["architectures"]
_BRANDS: list[str] = _TABLES["brands"]
_QUADRO_MEMORY: dict[str, int] = _TABLES["quadro_memory"]
_NEVER_ON_A_QUADRO: list[str] = _TABLES["never_on_a_quadro"]

# Gigabytes: 80GB, a vGPU's 24Q, or a number that hung on a hyphen, which `#` marks.
_SIZE = re.compile(r"#(\d+)[a-z]*|(\d+)(?:gi?b?|q)")
_PACKAGING = re.compile("|".join(_TABLES["packaging"]))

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
    """A compute capability to compile for, such as 8.6, 9.0a or 8.6+PTX."""

    major: int
    minor: int
    variant: str = ""
    """`a` for features of this one chip, `f` for those of its family."""
    ptx: bool = False

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.variant}{'+PTX' if self.ptx else ''}"

    @property
    def number(self) -> int:
        """86 for 8.6."""
        return self.major * 10 + self.minor

    @property
    def digits(self) -> str:
        """The capability as nvcc spells it after `sm_`, such as "90a"."""
        return f"{self.major}{self.minor}{self.variant}"

    @property
    def cmake(self) -> str:
        """An entry of CMAKE_CUDA_ARCHITECTURES, where a bare number means PTX as well."""
        return self.digits if self.ptx else f"{self.digits}-real"


def parse_compute(texts: str | Iterable[str]) -> tuple[Compute, ...]:
    """Return the capabilities that the text names, each once and oldest first.

    `none` gives none, and `native` gives those of this machine's GPUs.
    """
    text = str(texts) if isinstance(texts, str | int | float) else ",".join(map(str, texts))
    if text.strip().lower() == "none":
        return ()
    found: list[Compute] = []
    for item in map(str.strip, re.split("[,;]", text)):
        for mention in _mentions(item):
            found += (replace(each, ptx=mention.ptx) for each in _resolve(item, mention))
    if not found:
        raise _not_understood(text)
    with_ptx = {each.digits for each in found if each.ptx}
    return tuple(sorted({each for each in found if each.ptx or each.digits not in with_ptx}))


@dataclass
class _Mention:
    """One GPU in the text: a number, a model or `native`, with the words that describe it."""

    model: str
    details: list[str]
    ptx: bool = False

    def takes(self, detail: str) -> bool:
        """Return whether a word that follows belongs to this GPU, and not to the next."""
        if detail not in _ARCHITECTURES:
            return detail not in _BRANDS
        fits = any(each in _ARCHITECTURES[detail] for each in _candidates(self.model))
        return fits and not any(each in _ARCHITECTURES for each in self.details)


def _mentions(item: str) -> list[_Mention]:
    """Split an item into its GPUs. Spaces separate GPUs, but also the words of one name."""
    words = _words(item)
    mentions: list[_Mention] = []
    waiting: list[str] = []
    while words:
        length = 1
        if words[0] == "+ptx" and mentions:
            mentions[-1].ptx = True
        elif _is_detail(words[0]):
            follows = mentions and not waiting and mentions[-1].takes(words[0])
            (mentions[-1].details if follows else waiting).append(words[0])
        elif length := _length_of_name(words):
            name = words[:length]
            mentions.append(_Mention(_model(name), [*waiting, *filter(_is_detail, name)]))
            waiting = []
        else:
            raise _not_understood(item)
        words = words[length:]
    if mentions:
        mentions[-1].details += waiting
    elif alone := next((word for word in waiting if word in _ARCHITECTURES), None):
        raise InputError(
            f"'{item}' names an architecture, and no GPU.",
            f"Give the model, or its capability: {' or '.join(_ARCHITECTURES[alone])}.",
        )
    return mentions


def _words(item: str) -> list[str]:
    """Split an item into lower-case words, in one standard spelling."""
    spelled = re.sub(r"\b(sm|compute)_", r"\1", item.lower()).replace("_", "-")
    for pattern, replacement in _RESPELLINGS:
        spelled = re.sub(pattern, replacement, spelled)
    spelled = _TAIL.sub(lambda match: match[1] + match[2].replace("-", " #"), spelled)
    return re.findall(r"[^\s()-]+", spelled)


def _length_of_name(words: list[str]) -> int:
    """Return how many of the first words name one GPU. The longest wins: RTX 3050 A."""
    for length in range(min(_LONGEST_NAME, len(words)), 1, -1):
        if not _is_detail(words[length - 1]) and _capabilities_of(_model(words[:length])):
            return length
    return int(words[0] == "native" or bool(_candidates(words[0])))


def _is_detail(word: str) -> bool:
    """Return whether a word only describes a model, as `Tesla`, `80GB` and `Ada` do."""
    known = word in (*_ARCHITECTURES, *_BRANDS, *_NEVER_ON_A_QUADRO)
    return known or bool(_SIZE.fullmatch(word) or _PACKAGING.fullmatch(word))


def _model(words: list[str]) -> str:
    return "".join(word for word in words if not _is_detail(word))


def _resolve(item: str, mention: _Mention) -> list[Compute]:
    """Return the capability of a GPU that the text mentions, or several for `native`."""
    if (model := mention.model) == "native":
        return _of_this_machine()
    major, minor = _disambiguate(item, model, _candidates(model), mention.details).split(".")
    number = _NUMBER.fullmatch(model)
    return [Compute(int(major), int(minor), number[3] if number else "")]


def _candidates(model: str) -> list[str]:
    """Return the capabilities that a number or a model's name may stand for."""
    number = _NUMBER.fullmatch(model)
    return [f"{number[1]}.{number[2]}"] if number else _capabilities_of(model)


def _capabilities_of(model: str) -> list[str]:
    return [
        capability
        for capability, models in _MODELS.items()
        if re.fullmatch(f"(dgx|hgx)?({'|'.join(models)})(ti)?", model)
    ]


def _disambiguate(typed: str, model: str, candidates: Sequence[str], details: Sequence[str]) -> str:
    """Return the one capability, of those that a model may have, that its details allow."""
    for word in details:
        allowed = _ARCHITECTURES.get(word, candidates)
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
    """Return whether a name such as `RTX 6000` means the first card of that name.

    It does, unless a detail points to a later one.
    """
    if "quadro" in details:
        return True
    sizes = [int(size[1] or size[2]) for word in details if (size := _SIZE.fullmatch(word))]
    signs = (*_NEVER_ON_A_QUADRO, "max", "maxq") if model == "rtx6000" else _NEVER_ON_A_QUADRO
    is_later = any(word in signs for word in details)
    return not is_later and max(sizes, default=1) <= _QUADRO_MEMORY.get(model, 0)


def _of_this_machine() -> list[Compute]:
    """Ask nvidia-smi for the capabilities of this machine's GPUs."""
    fix = "Name the target's GPUs instead, as in --compute 8.6; 'buildkit probe' there shows them."
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    if not (program := shutil.which(query[0])):
        raise UnavailableError("'native' needs a GPU in this machine; it has no nvidia-smi.", fix)
    answer = process.run([program, *query[1:]], timeout=60)
    found = re.findall(r"^\s*(\d+)\.(\d)\s*$", answer.output, re.MULTILINE)
    if not (answer.ok and found):
        raise UnavailableError(f"nvidia-smi names no GPU for 'native': {answer.tail(1)}", fix)
    return [Compute(int(major), int(minor)) for major, minor in found]


def _not_understood(text: str) -> InputError:
    return InputError(
        f"'{text.strip()}' is not a compute capability or a known GPU.",
        "Write it like 8.6, 86, sm_86, 8.6+PTX, 9.0a, A100, 'RTX 3090', native or none.",
    )
