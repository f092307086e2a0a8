# run: --with numpy
import os

os.environ["RAPIDFUZZ_IMPLEMENTATION"] = "cpp"  # or it would fall back on Python in silence

from rapidfuzz import fuzz, process
from rapidfuzz.distance import Levenshtein, metrics_py

words = ["kitten", "sitting", "mitten", "smitten" * 20, "Übermaß", ""]
distances = process.cdist(words, words, scorer=Levenshtein.distance, workers=2)
assert distances.tolist() == [[metrics_py.levenshtein_distance(a, b) for b in words] for a in words]
assert distances[0, 1] == 3
assert process.extractOne("sittin", words, scorer=fuzz.ratio)[0] == "sitting"
try:
    Levenshtein.distance(1, 2)
except TypeError:
    pass
else:
    raise AssertionError("a C++ exception was lost")
