"""NVIDIA's product names, and the compute capability of each."""

import re
from collections.abc import Sequence

from buildkit.core.errors import InputError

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
