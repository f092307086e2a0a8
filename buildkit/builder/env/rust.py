from buildkit.toolchain.cargo import RustBuild as RustBuild
