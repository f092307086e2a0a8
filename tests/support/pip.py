"""pip itself, for tests that need released wheels or an environment as users make it."""

import subprocess
import sys


def pip(*arguments, python=sys.executable):
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *arguments], check=True)
