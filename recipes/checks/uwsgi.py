"""Run a script in the Python that the server embeds."""

import subprocess
import sys
from pathlib import Path

# Its Python plugin runs a script in place of a server, with the module that only it has.
Path("inside.py").write_text("import uwsgi, uwsgidecorators, zlib; print('crc', zlib.crc32(b'a'))")
command = [Path(sys.prefix, "bin/uwsgi"), "--master", "--pyrun", "inside.py"]
output = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
assert "crc 3904355907" in output.stdout + output.stderr, output
