"""A Conan hook. Conan builds each package in a folder with a random name; no binary may keep it."""

import shlex

from conan import ConanFile


def pre_generate(conanfile: ConanFile) -> None:
    flags = list(conanfile.conf.get("user.buildkit:path_flags", default=[]))
    if not flags or not conanfile.name:
        return
    names = {each.package_folder: each.ref.name for each in conanfile.dependencies.host.values()}
    names |= {conanfile.folders.base_source: conanfile.name, conanfile.folders.base_build: "build"}
    flags += [f"-ffile-prefix-map={folder}={name}" for folder, name in names.items() if folder]
    for name in ("tools.build:cflags", "tools.build:cxxflags"):
        conanfile.conf.append(name, [shlex.quote(flag) for flag in flags])
