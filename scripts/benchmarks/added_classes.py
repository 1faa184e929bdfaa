"""--add-classes against a model trained on all the photos at once: top-1 on the old classes and on the new ones.

python scripts/benchmarks/added_classes.py TRAIN_FOLDER TEST_FOLDER NEW,NEW,NEW [NEW,NEW,NEW ...]

Both folders have a subfolder for each class. Each set of new classes is one trial, with its own seed.
"""

import argparse
import logging
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import resrun


def labelled(folder):
    return [(path, path.parent.name) for path in sorted(folder.glob("*/*"))]


def scores(model, test, new):
    """Top-1 in percent: on the old classes, the new ones, and all."""
    paths, labels = zip(*test, strict=True)
    right = 100 * np.equal([result.predictions[0].label for result in model.classify(list(paths))], labels)
    is_new = np.isin(labels, new)
    return right[~is_new].mean(), right[is_new].mean(), right.mean()


def trial(job, new, seed, folder):
    def train(data, model, name, **options):
        started, file = time.monotonic(), folder / f"{name} {seed}.safetensors"
        return resrun.train(data, model, output=file, seed=seed, progress=False, **options), time.monotonic() - started

    photos = labelled(job.train)
    old = [photo for photo in photos if photo[1] not in new]
    added = [photo for name in new for photo in [each for each in photos if each[1] == name][: job.photos]]
    train(old, job.model, "first")
    first = folder / f"first {seed}.safetensors"
    runs = {
        "all at once": train(old + added, job.model, "joint"),
        "added, without the old photos": train(added, first, "replayed", add_classes=True),
        "added, with the old photos": train(old + added, first, "tuned", add_classes=True),
    }
    return {name: (*scores(result.model, labelled(job.test), new), took) for name, (result, took) in runs.items()}


def show(title, rows):
    print(f"{title:32} {'old':>5} {'new':>5} {'all':>5} seconds")
    for name, row in rows.items():
        print(f"  {name:30}", *(f"{value:5.1f}" for value in row), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("new", nargs="+")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--photos", type=int, default=20, help="of each new class")
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the models")
    job, trials = parser.parse_args(), []
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as folder:
        for seed, new in enumerate(job.new):
            trials.append(trial(job, new.split(","), seed, job.keep or Path(folder)))
            show(new, trials[-1])
    show("mean", {name: np.mean([each[name] for each in trials], 0) for name in trials[0]})


if __name__ == "__main__":
    main()
