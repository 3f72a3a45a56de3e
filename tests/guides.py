"""Runs a guide's code as a reader would: its Python in order, its commands, and its files."""

import os
import re
import subprocess
import sys
from pathlib import Path

GUIDES = sorted(Path(__file__).parents[1].glob("docs/guides/*.md"))
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_FILE, _END = re.compile(r"# (\w+\.py)\n"), "<end of a block>"


def outputs(guide, folder):
    """For each block of text, what it says and what the block of code before it printed."""
    blocks, script = BLOCK.findall(guide.read_text("utf-8")), ["import subprocess"]
    for language, code in blocks:
        if name := _FILE.match(code):
            (folder / name[1]).write_text(code)
        elif language == "sh":
            script.append(f"subprocess.run(['sh', '-ec', {code!r}], check=True)")
        elif language == "python":
            script.append(code)
        script.append(f"print({_END!r}, flush=True)")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(script)],
        cwd=folder,
        env={**os.environ, "PATH": path, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    printed = done.stdout.split(f"{_END}\n")
    return [(text, printed[at - 1]) for at, (kind, text) in enumerate(blocks) if kind == "text"]
