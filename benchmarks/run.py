"""Runs every benchmark, or those named, and prints one table. Each gets a process of its own."""

import subprocess
import sys
from pathlib import Path

from harness import print_table

if __name__ == "__main__":
    scripts = sorted(path for path in Path(__file__).parent.glob("*.py") if "\ndef rows(" in path.read_text())
    print_table([])
    for script in (script for script in scripts if script.stem in sys.argv or len(sys.argv) == 1):
        done = subprocess.run([sys.executable, script], capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{script.name} failed:\n{done.stderr}")
        print(*[line for line in done.stdout.splitlines() if line.startswith("|")][2:], sep="\n", flush=True)
