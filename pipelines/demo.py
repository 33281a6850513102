"""Classify the photos that scikit-image ships, with the four commands of the README."""

import shlex
import shutil
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

PHOTOS = {
    "astronaut": ["astronaut.png"],
    "cat": ["chelsea.png"],
    "coins": ["coins.png"],
    "cup_of_coffee": ["coffee.png"],
    "galaxies": ["hubble_deep_field.jpg"],
    "motorcycle": ["motorcycle_left.png", "motorcycle_right.png"],
    "page_of_text": ["page.png", "text.png"],
    "photographer": ["camera.png"],
    "rocket": ["rocket.jpg"],
}
COMMANDS = [
    "encode-images photos --out store --labels folders",
    "build-prototypes --store store --templates openai-7 --out index",
    "classify store --index index --out predictions.parquet",
    "sql 'SELECT path, prediction, probability FROM predictions ORDER BY path' --predictions predictions.parquet",
    "evaluate predictions.parquet",
]


def main(work: Path = Path("build/demo")) -> None:
    for label, names in PHOTOS.items():
        (folder := work / "photos" / label).mkdir(parents=True, exist_ok=True)
        for name in names:
            shutil.copy2(str(files("skimage") / "data" / name), folder)
    for command in COMMANDS:
        print(f"\n$ embedstore {command}", flush=True)
        if status := subprocess.call([sys.executable, "-m", "embedstore", *shlex.split(command)], cwd=work):
            sys.exit(status)


if __name__ == "__main__":
    main()
