"""Runs the README's example on photos that scikit-image ships."""

import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"]
COMMAND = "predict photos --class person --class cat --class drink --class vehicle"

if __name__ == "__main__":
    folder = Path("build/demo/photos")
    folder.mkdir(parents=True, exist_ok=True)
    for name in PHOTOS:
        shutil.copy2(str(files("skimage") / "data" / name), folder)
    print(f"$ embedstore {COMMAND}", flush=True)
    sys.exit(subprocess.call([sys.executable, "-m", "embedstore", *COMMAND.split()], cwd=folder.parent))
