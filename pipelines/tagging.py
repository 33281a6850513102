"""How well `tag` and `search --all` do on COCO_Tiny. Its constants were chosen on other photos, those of coco128."""

import argparse
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import embedstore
from pipelines.report import print_table

SHOWN = ("map", "micro_f1", "precision", "recall")


def main(coco: Path, work: Path, regions: bool) -> None:
    store, index, out, truth = work / "store", work / "index", work / "tags.parquet", work / "truth.jsonl"
    summary = embedstore.encode_images([coco / "train2017", coco / "val2017"], out=store, regions=regions)
    megabytes = sum(file.stat().st_size for file in store.rglob("*.parquet")) / 1e6
    print(f"\n{'With' if regions else 'Without'} regions: {summary.seconds}, {megabytes:.2f} MB")
    files = [json.loads(file.read_text()) for file in sorted(coco.glob("annotations/instances_*.json"))]
    names = {each["id"]: each["name"] for each in files[0]["categories"]}
    shown = {
        image["file_name"]: {
            names[each["category_id"]] for each in file["annotations"] if each["image_id"] == image["id"]
        }
        for file in files
        for image in file["images"]
    }

    def tag(classes: list[str], **options: object) -> None:
        embedstore.build_prototypes(store=store, classes=classes, templates="openai-7", out=index)
        embedstore.tag(store, index=index, out=out, top_k=len(classes), **options)

    def scores(file: Path) -> list[float]:
        return [100 * embedstore.evaluate(file, labels=coco / "annotations").overall[key][0].as_py() for key in SHOWN]

    tag(classes := list(names.values()))
    rows, random = [["80 classes", *scores(out)]], np.random.default_rng(0)
    gains = []
    for _ in range(10):
        fitted = random.choice(list(shown), 40, replace=False)
        truth.write_text("".join(json.dumps({"path": path, "tags": list(shown[path])}) + "\n" for path in fitted))
        embedstore.tag(store, index=index, out=work / "fitted.parquet", top_k=80, labels=truth)
        both = embedstore.evaluate([out, work / "fitted.parquet"], labels=coco / "annotations").overall
        gains.append(100 * np.array([both[key] for key in SHOWN]).T)
    rows += [
        [name, *each] for name, each in zip(("The other 120 photos", "fitted on 40"), np.mean(gains, 0), strict=True)
    ]
    print_table(
        ["", "mAP", "Micro F1", "Precision", "Recall"], ([name, *(f"{x:.1f}" for x in row)] for name, *row in rows)
    )

    rows, paths = [], pq.read_table(out)["path"].to_pylist()
    for size in (1, 3):
        hits = tagged = true = clear = false_alarms = 0
        for some in np.array_split(random.permutation(classes), -(-len(classes) // size)):
            if size == 1:
                matches = embedstore.search(store, str(some[0]), all=True)["path"].to_pylist()
                found = {path: some[: path in matches] for path in paths}
            else:
                tag(some.tolist())
                found = dict(zip(*pq.read_table(out, columns=["path", "tags"]).to_pydict().values(), strict=True))
            for path, tags in found.items():
                ours, theirs = set(tags), shown[path] & set(some)
                hits, tagged, true = hits + len(ours & theirs), tagged + len(ours), true + len(theirs)
                clear, false_alarms = clear + (not theirs), false_alarms + bool(ours and not theirs)
        shares = (2 * hits / (tagged + true), hits / tagged, hits / true, false_alarms / clear)
        rows.append(["search --all" if size == 1 else size, *(f"{100 * share:.1f}" for share in shares)])
    print_table(["Classes at a time", "Micro F1", "Precision", "Recall", "Tagged, of the photos that show none"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", metavar="COCO_TINY", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/tagging"))
    options = parser.parse_args()
    for regions in (False, True):
        main(options.coco, options.work / ("regions" if regions else "whole"), regions)
