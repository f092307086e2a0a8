"""Choose the releases and variants whose CUDA the target can run, or those for the CPU.

All of it comes from metadata, so it needs no download. The audit later judges the binaries.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from packaging.version import Version

from buildkit.core.context import Context
from buildkit.core.versions import version_key
from buildkit.cuda.gpus import parse_compute
from buildkit.cuda.packages import cuda_of_release, cuda_of_requirement, variant_of
from buildkit.cuda.releases import driver_for_runtime, known_releases, last_cuda_for
from buildkit.index.client import File
from buildkit.index.releases import Fix, Reason
from buildkit.index.requirements import name_of
from buildkit.index.resolve import Chosen, Resolver
from buildkit.recipe.catalog import known_about
from buildkit.wheelhouse.request import WheelhouseRequest

_MOST_SILENT = 5
"""How many releases that name no CUDA are looked past, for an older one that names another."""


class _Objection(NamedTuple):
    """Why a release does not suit the target."""

    text: str
    is_certain: bool
    """It cannot run there. Otherwise another release is only preferred."""


class VariantChooser:
    """Steers a resolver away from releases that are built for other GPUs than the target's."""

    def __init__(self, context: Context, request: WheelhouseRequest, resolver: Resolver) -> None:
        self._context, self._request, self._resolver = context, request, resolver
        self._gpu = gpu = request.profile.gpu
        self._gpus = parse_compute(gpu.compute) if gpu.compute else ()
        self._wants_gpu = bool(request.settings.compute and self._gpus)
        self._wants_cpu = bool(request.settings.compute) and not self._gpus
        self._tried: set[tuple[str, Version]] = set()

    def narrow(self, chosen: Chosen) -> bool:
        """Rule out one project's unsuitable releases, if a set is left. Return whether it did."""
        for name, extras in self._topmost(chosen, self._objection):
            file, objection = chosen[name], self._objection(name, chosen[name], extras)
            is_pinned = self._resolver.releases(name).preferred == file.version
            # A guess at the driver is no reason to move a pin.
            is_guess = objection and not objection.is_certain and not self._wants_cpu
            if (name, file.version) in self._tried or (is_pinned and is_guess):
                continue
            self._tried.add((name, file.version))
            if self._wants_cpu:
                unsuitable = self._all_but_cpu_variants(name)
            else:
                unsuitable = self._down_to_suitable(name, file, extras)
            if unsuitable and self._resolver.rule_out(name, unsuitable):
                return True
        return False

    def problems(self, chosen: Chosen) -> Iterator[Reason]:
        """Yield each chosen release that cannot run on the target."""
        for name, extras in self._topmost(chosen, self._objection):
            objection = self._objection(name, chosen[name], extras)
            if objection and objection.is_certain:
                text = f"{name} {chosen[name].version}: {objection.text}, and no other release fits"
                yield Reason(text, Fix.OTHER_CUDA)

    def advise(self, chosen: Chosen) -> None:
        """Note each chosen release that may not suit the target, and a --compute without effect."""
        note, request = self._context.note, self._request
        for name, extras in self._topmost(chosen, self._objection):
            if objection := self._objection(name, chosen[name], extras):
                has_no_variant = self._wants_cpu and not self._all_but_cpu_variants(name)
                advice = known_about("cpu_variants", name) if has_no_variant else []
                note(" ".join([f"{name} {chosen[name].version}: {objection.text}.", *advice]))
        for_cuda = dict(self._topmost(chosen, self._cuda))
        if not (self._wants_cpu or self._gpus or self._gpu.driver or self._gpu.cuda):
            for name, extras in for_cuda.items():
                cuda = self._cuda(name, chosen[name], extras)
                note(
                    f"{name} {chosen[name].version} is for CUDA {cuda}, which needs "
                    f"{driver_for_runtime(f'{cuda}.0')} to use a GPU. Name the target's GPUs with "
                    "--compute, or pass --compute none."
                )
        recipes = filter(None, map(request.recipe_for, chosen))
        if self._wants_gpu and not (for_cuda or request.build or any(it.cuda for it in recipes)):
            note("No recipe here builds for CUDA. To build a package for it, add --build NAME.")

    def _topmost(
        self, chosen: Chosen, test: Callable[[str, File, Collection[str]], object]
    ) -> Iterator[tuple[str, set[str]]]:
        """Yield each project that passes the test, with its extras, but none that those require.

        What --take names is left out too, with all that it requires.
        """
        extras: dict[str, set[str]] = defaultdict(set)
        requires: dict[str, set[str]] = defaultdict(set)
        for by, wanted in self._resolver.needs(chosen, self._resolver.roots):
            extras[name_of(wanted)] |= wanted.extras
            requires[by].add(name_of(wanted))

        def below(name: str) -> list[str]:
            found = [name]
            for each in found:  # which grows meanwhile
                found += requires[each].difference(found)
            return found

        passing = [name for name, file in chosen.items() if test(name, file, extras[name])]
        covered = {each for name in self._request.take for each in below(name)}
        for name in sorted(passing, key=lambda it: -len(below(it))):
            if name not in covered:
                covered.update(below(name))
                yield name, extras[name]

    def _cuda(self, name: str, file: File, extras: Collection[str]) -> int | None:
        """Return the major release of CUDA that a file is for, if its metadata tells."""
        if own := cuda_of_release(name, file.version):
            return own
        parts = (self._resolver.requirements(name, file, extra) for extra in ("", *extras))
        majors = (cuda_of_requirement(wanted) for part in parts for wanted in part)
        return max(filter(None, majors), default=None)

    def _objection(self, name: str, file: File, extras: Collection[str]) -> _Objection | None:
        variant, cuda = variant_of(file.version), self._cuda(name, file, extras)
        if self._wants_cpu:
            if cuda:
                return _Objection(f"it is for CUDA {cuda}, though --compute is none", False)
            if variant != "cpu" and (variant or self._all_but_cpu_variants(name)):
                return _Objection("it is not a variant for the CPU", False)
            return None
        if (variant == "other" and self._gpus) or (variant == "cpu" and self._wants_gpu):
            return _Objection("it is not a variant for NVIDIA's GPUs", False)
        return self._objection_to_cuda(cuda) if cuda else None

    def _objection_to_cuda(self, cuda: int) -> _Objection | None:
        profile, needed = self._request.profile.name, driver_for_runtime(f"{cuda}.0")
        for gpu in self._gpus:
            if cuda > (last_cuda_for(gpu.number) or cuda):
                return _Objection(
                    f"it is for CUDA {cuda}, which has dropped capability {gpu}", True
                )
        text = f"it is for CUDA {cuda}, which needs {needed}"
        if needed and needed.rules_out(self._gpu.driver):
            return _Objection(f"{text}, and {profile} has {self._gpu.driver}", True)
        if not self._gpu.driver and cuda > (self._assumed_cuda() or cuda):
            return _Objection(f"{text}, and {profile} states no gpu.driver", False)
        return None

    def _assumed_cuda(self) -> int | None:
        """Return the CUDA that an unknown driver is taken to run, which a build would use too."""
        if (named := str(self._gpu.cuda or ""))[:1].isdigit():
            return version_key(named)[0]
        fitting = (it for it in known_releases() if all(map(it.compiles, self._gpus)))
        return next((version_key(it.version)[0] for it in fitting), None) if self._gpus else None

    def _offered(self, name: str) -> list[File]:
        """Return the files that the user's own requirements allow, newest first."""
        releases = self._resolver.releases(name)
        allowed = releases.specifier.filter(releases.offered)
        return [releases.offered[each] for each in sorted(allowed, reverse=True)]

    def _all_but_cpu_variants(self, name: str) -> dict[Version, str]:
        """Return the reason against each other release, if the project has variants for the CPU."""
        if all(variant_of(each.version) != "cpu" for each in self._offered(name)):
            return {}
        others = (it for it in self._resolver.releases(name).offered if variant_of(it) != "cpu")
        return dict.fromkeys(others, "--compute none asks for the variant for the CPU")

    def _down_to_suitable(
        self, name: str, chosen: File, extras: Collection[str]
    ) -> dict[Version, str]:
        """Return the reason against each release from `chosen` down to one for a suitable CUDA.

        Returns nothing if there is none. A release that names no CUDA will not do, since it may
        merely lack the extra, or be a placeholder.
        """
        reasons, silent, newest = {}, 0, Version(chosen.version.public)
        older = (it for it in self._offered(name) if Version(it.version.public) <= newest)
        for file in (chosen, *older):
            if objection := self._objection(name, file, extras):
                reasons[file.version] = objection.text
            elif self._cuda(name, file, extras):
                return reasons
            elif (silent := silent + 1) > _MOST_SILENT:
                break
            else:
                reasons[file.version] = "it does not say which CUDA it is for"
        return {}
