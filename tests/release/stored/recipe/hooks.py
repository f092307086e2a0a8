from buildkit import NextStep


def check(plan, source):
    return f"Checked {plan.recipe.name} for {plan.profile.name} with {plan.jobs} jobs."


def defines(build):
    assert (build.source / "tiny.c").is_file()
    assert build.toolchain.compilers.cxx.is_file()
    assert build.toolchain.sysroot.root.is_dir()
    return {"ONES": str(2 + len(build.plan.features))}


def arrange(build, folder):
    (folder / "arranged.txt").write_text(build.plan.python)


def next_step(build, folder):
    return NextStep(("ls", folder.name), {"BUILT_IN": build.folder.name})
