"""The digests of the lock file's format 1."""

from buildkit import Profile, Recipe, list_profiles, load_profile, load_recipe
from buildkit.records import lockfile, migrate
from tests.support.releases import STORED, stored_json

# These are inputs of their own, or change nothing that is built, or are merged in before hashing.
UNHASHED_IN_RECIPES = {
    *("format", "description", "aliases", "smoke_test", "versions", "patches", "architectures"),
    *("hooks", "library", "features", "cuda", "cross", "musl", "test_command", "test_requirements"),
    "enclave",
}


def keys_in(table):
    nested = (f"{k}.{inner}" for k, v in table.items() if isinstance(v, dict) for inner in v)
    return {*table, *nested}


def test_they_are_those_of_the_release():
    released = stored_json("every-key/as-read.json")["digests"]
    profile, recipe = (
        load_profile(STORED / "every-key/profile.toml"),
        load_recipe(STORED / "every-key"),
    )
    assert lockfile.profile_digest(profile) == released["profile.toml"]
    assert lockfile.recipe_digest(recipe, ["tens.patch"]) == released["recipe.toml"]


def test_no_key_is_forgotten():
    profile = Profile().model_dump(exclude={"format", "name", "description", "libos"})
    assert keys_in(profile) == keys_in(lockfile.PROFILE_KEYS)
    recipe = Recipe(name="a").model_dump(exclude=UNHASHED_IN_RECIPES)
    assert keys_in(recipe) == keys_in(lockfile.RECIPE_KEYS)


def test_every_built_in_profile_is_on_record():
    """After changing one, append its new form to its list in profiles/released.json."""
    recorded = {(name, lockfile.profile_digest(each)) for name, each in migrate.released_profiles()}
    for profile in list_profiles():
        assert profile.native or (profile.name, lockfile.profile_digest(profile)) in recorded
