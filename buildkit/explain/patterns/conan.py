"""What Conan complains of."""

from buildkit.explain.pattern import ErrorPattern

_PACKAGE = r"(?P<package>[\w.+-]+/[^\s':]+)"

PATTERNS = (
    ErrorPattern(
        "conan-setup",
        r"Invalid setting '(?P<value>[^']*)' is not a valid '(?P<setting>settings\.[\w.]+)' value",
        "Conan's settings.yml does not list {value} for {setting}, as when the compiler is newer "
        "than Conan",
        "upgrade Conan, or add the value to settings_user.yml in its home folder",
    ),
    ErrorPattern(
        "conan-setup",
        r"'(?P<setting>settings\.[\w.]+)' (?:value not defined|doesn't exist)",
        "Conan's profile gives no usable {setting}",
        "set it in the profile; buildkit render writes a whole one",
    ),
    ErrorPattern(
        "conan-setup",
        r"The default (?:build|host) profile '[^']*' doesn't exist|ERROR: Profile not found",
        "Conan has no such profile",
        "run conan profile detect, or pass the profiles that buildkit render writes",
    ),
    ErrorPattern(
        "conan-setup",
        f"Missing prebuilt package for '{_PACKAGE}",
        "no remote has a binary of {package} for these settings",
        "pass --build=missing",
    ),
    ErrorPattern(
        "conan-setup",
        rf"(?:Package|Unable to find) '{_PACKAGE}' (?:not resolved|in remotes)",
        "no remote that Conan knows has {package}",
        "check the reference with conan search, and the remotes with conan remote list",
        follows=("download-failed",),
    ),
    ErrorPattern(
        "conan-setup",
        r"Version range '[^']*' from requirement '(?P<package>[^']+)'",
        "no release of {package} is in that range",
        "see the releases with conan search, and the remotes with conan remote list",
        alongside="could not be resolved",
    ),
    ErrorPattern(
        "conan-setup",
        r"ERROR: Version conflict: |conflicts with already defined",
        "two packages require different versions of a third",
        "require the one to use in your own conanfile, with override=True or force=True",
    ),
    ErrorPattern(
        "conan-setup",
        rf"(?<!\S){_PACKAGE}: Invalid(?: ID)?: ",
        "the recipe of {package} refuses this configuration",
        "change the setting that it names; often that is compiler.cppstd",
        alongside="there are invalid packages",
    ),
    ErrorPattern(
        "conan-setup",
        r"cannot import name '\w+' from 'conans'|No module named 'conans"
        r"|Options should be specified as 'pkg|Unrecognized field 'build_requires'"
        r"|Invalid generator 'cmake|conan[\w\s]{0,20}: error: unrecognized arguments",
        "a recipe, a profile or a command is written for Conan 1, and this is Conan 2",
        "use its newer revision, or pip install 'conan<2'",
    ),
    ErrorPattern(
        "conan-setup",
        r"Current Conan version \([\d.]+\) does not satisfy",
        "a recipe needs another version of Conan",
        "install the version that it names",
    ),
    ErrorPattern(
        "conan-setup",
        r"option '[\w.]+' doesn't exist|is not a valid 'options\.",
        "a package does not have an option, or a value, that is set for it",
        "see its options with conan inspect",
    ),
    ErrorPattern(
        "conan-setup",
        rf"Requirement '{_PACKAGE}' not in lockfile",
        "Conan's lock file does not have {package}",
        "make it again with conan lock create",
    ),
    ErrorPattern(
        "conan-setup",
        "System requirements: '[^']*' are missing",
        "a recipe wants packages of the system, and Conan may not install them",
        "install the ones that it names, or turn off the option that needs them",
    ),
)
