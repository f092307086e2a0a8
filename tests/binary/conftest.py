from tests.support.elf import dlopen, outside, tree

__all__ = ["dlopen", "outside", "tree"]
