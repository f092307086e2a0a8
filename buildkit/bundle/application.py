"""A staged application, and the class `Format` for the files that are made of one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from buildkit.bundle import portable, stage
from buildkit.bundle.settings import BundleSettings
from buildkit.core.context import Context
from buildkit.core.files import inside
from buildkit.sandbox.sandbox import Sandbox
from buildkit.sandbox.system import PREFIX, site_packages
from buildkit.sandbox.test import SmokeResult
from buildkit.target.load import load_profile
from buildkit.target.profile import Profile


@dataclass(frozen=True)
class Application:
    """A bundle's folder that has passed its audit, and is not yet published."""

    name: str
    """Safe as a file's name and as an argument."""
    settings: BundleSettings
    folder: Path
    """Holds `stage.ROOT`, `stage.SBOM` and `stage.LICENCES`, and for most `stage.LAUNCHER`."""
    staged: stage.Staged
    sandbox: Sandbox
    """Has the same Python and packages, on the target's libc."""
    is_import_test: bool
    """Whether the script only imports the packages, for want of an entry point."""
    script: str | None
    """The path in the tree of the script that starts, if any does."""

    @property
    def start(self) -> tuple[str, ...]:
        """Python and the script, by their paths in the tree."""
        return (f"{PREFIX}/bin/python{self.sandbox.python}", *filter(None, [self.script]))

    @property
    def command(self) -> tuple[str, ...]:
        """What starts it, where the tree is the root folder."""
        return (*self.start, *self.settings.arguments)

    @property
    def environment(self) -> dict[str, str]:
        """Its variables on an ordinary system, where the tree is the root folder."""
        usual = {"PATH": f"{PREFIX}/bin", "TZDIR": f"{PREFIX}/{portable.ZONES}"}
        return {**usual, **(self.settings.environment or {})}

    @property
    def packages(self) -> Path:
        """The tree's site-packages."""
        return site_packages(inside(self.staged.root, PREFIX), self.sandbox.python)


class Format(ABC):
    """A kind of file that `--as` makes of a bundle."""

    suffix: str
    default_profile: str = "host"
    runs_launcher = True
    """Whether starting the folder is its test. If not, `write` tests it."""

    def choose_profile(self, context: Context, settings: BundleSettings) -> Profile:
        """Return the target, or fail on settings that do not suit the format."""
        return load_profile(settings.profile or self.default_profile)

    @abstractmethod
    def write(self, context: Context, application: Application, file: Path) -> SmokeResult | None:
        """Write the file, and return the result of its own test if it has one."""
