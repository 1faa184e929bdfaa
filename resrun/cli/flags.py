"""Each option's spelling, type and help, by its name in `jobs.requests`. A default here comes before the request's."""

import re
from pathlib import Path
from typing import Annotated, Literal

from resrun.cli.parameters import Argument, Option
from resrun.errors import UsageError

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _class_weights(text: str | None) -> str | dict[str, float] | None:
    if text in (None, "balanced"):
        return text
    pair = r"\s*(.+?)\s*=\s*([0-9]*\.?[0-9]+)\s*(?:,|$)"
    if not text or not re.fullmatch(f"(?>{pair})+", text):
        raise UsageError(f"--class-weights takes balanced, or names and numbers as in cat=2,dog=0.5; not {text!r}")
    return {name: float(weight) for name, weight in re.findall(pair, text)}


def _seconds(text: str | None) -> float | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(s|m|min|h|d)", text.strip().lower())
    if not match:
        raise UsageError(f"--time-limit takes a number and a unit, as in 90s, 20m or 2h; not {text!r}")
    return float(match[1]) * _SECONDS[match[2]]


class Flags:
    """Those that several commands share. A command's subclass adds its own, or words one otherwise."""

    paths: Annotated[list[str] | None, Argument(metavar="[PATH]...", help="Files, and folders to search.")]
    list_file: Annotated[str | None, Option("--list", metavar="FILE", help="A list of images; - is stdin.")]
    data: Annotated[str, Argument(metavar="DATA", help="An image list, or a folder with a subfolder for each class.")]
    root: Annotated[str | None, Option(metavar="DIR", help="The folder that a list's paths are relative to.")]
    path_column: Annotated[str | None, Option(metavar="COLUMN", help="A list's column of paths: a name, or 1, 2...")]
    label_column: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A list's column of labels. Repeat it for a column per class.")
    ] = None
    class_level: Annotated[
        int | None, Option(min=1, metavar="N", help="Which level of nested folders has the classes; 1 is the top.")
    ]
    ignore: Annotated[
        list[str] | None, Option(metavar="NAME", help="A file, folder, column or sheet of the data set to leave out.")
    ] = None
    tag_separator: Annotated[
        str | None, Option(metavar="TEXT", help="What separates the tags in a label; none keeps each label whole.")
    ]
    label_order: Annotated[
        Literal["as-written", "minus-1", "plus-1", "text"] | None,
        Option(help="How integer labels map to the model's class indices. Default: as-written."),
    ]

    model: Annotated[str, Option("--model", metavar="MODEL", help="A name, a Hugging Face id, a file or a folder.")]
    fit: Annotated[
        Literal["crop", "squash", "pad", "squash-crop", "border"] | None,
        Option(help="How an image becomes square. Default: as the model's."),
    ]
    interpolation: Annotated[
        Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] | None,
        Option(help="The filter that resizes an image. Default: the model's."),
    ]
    white_level: Annotated[
        float | None, Option(metavar="VALUE", help="The sample that is white in 16-bit and float images, such as 4095.")
    ]
    image_size: Annotated[int | None, Option(min=1, help="The side of the model's input, in pixels. Default: its own.")]
    resize: Annotated[int | None, Option(min=1, help="The shorter side before the crop. Default: the model's.")]
    mean: Annotated[
        str | None, Option(metavar="R,G,B", help="Subtracted from pixels that run from 0 to 1. Default: the model's.")
    ]
    std: Annotated[str | None, Option(metavar="R,G,B", help="What pixels are then divided by. Default: the model's.")]
    bgr: Annotated[bool, Option("--bgr", help="The network takes blue first. --mean and --std stay red first.")]
    multi_label: Annotated[
        bool, Option("--multi-label", help="An image may have any number of labels, each with its own sigmoid.")
    ]
    scores: Annotated[
        Literal["logits", "probabilities"] | None,
        Option(help="What the model outputs, where its file leaves that open."),
    ]
    variant: Annotated[
        str | None,
        Option(metavar="WORDS", help="What a checkpoint's tensors cannot show, such as silu, blur-pool or groups=32."),
    ]
    class_names: Annotated[
        str | None, Option(metavar="FILE", help="The model's class names, one on each line. Default: its own.")
    ]

    output: Annotated[Path | None, Option(metavar="FILE", help="Default: standard output.")]
    report: Annotated[Path | None, Option("--report", metavar="FILE.html", help="Also write a page to look at.")]
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing output.")] = False
    resume: Annotated[bool, Option("--resume", help="Carry on the interrupted run that has this --output.")] = False

    reject_unknown: Annotated[
        bool, Option("--reject-unknown", help="An image unlike those that the model was trained on is unsure.")
    ] = False
    min_probability: Annotated[
        float | None, Option(metavar="P", help="An image whose best class is less likely than this is unsure.")
    ]

    exact_jpeg: Annotated[bool, Option("--exact-jpeg", help="Decode large JPEG files at full size: slower.")]
    batch_size: Annotated[int | None, Option(min=1, help="Images that a worker runs at once.")]
    accumulate: Annotated[int | None, Option(help="Batches whose gradients make one update. Default: 1.")]
    lr: Annotated[
        float | None,
        Option("--lr", "--learning-rate", help="The last stage's peak rate, for plain SGD in place of --relative-lr."),
    ]
    freeze: Annotated[
        Literal["none", "stem", "layer1", "layer2", "layer3", "layer4"] | None,
        Option(help="Fix every layer up to this stage. Fine-tuning's default: layer1."),
    ]
    freeze_bn: Annotated[
        bool | None,
        Option("--freeze-bn/--no-freeze-bn", help="Keep BatchNorm's statistics. Default: on, unless from scratch."),
    ]
    from_scratch: Annotated[bool | None, Option("--from-scratch", help="Start from random weights.")]

    threads: Annotated[int | None, Option(min=1, help="Default: the cores that this process may use.")]
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="A cap on peak resident memory, such as 2GB. Default: what can be spared."),
    ]
    cpu_memory: Annotated[int | None, Option("--cpu-memory", min=0, metavar="KIB", help="Glow: --memory, in KiB.")]
    precision: Annotated[
        Literal["float32", "bfloat16"] | None, Option(help="How convolutions multiply. Default: float32.")
    ]
    backend: Annotated[
        str | None, Option("--backend", metavar="NAME", help="Glow: CPU (the default), or Interpreter (plain NumPy).")
    ]

    quiet: Annotated[bool, Option("--quiet", "-q", help="Log only warnings and errors.")]


class PartitionFlags(Flags):
    dump_partition: Annotated[
        bool | None,
        Option("--dump-partition/--no-dump-partition", help="Glow: write the partitions to partitions.dot."),
    ]
    log_partition: Annotated[
        bool | None,
        Option("--log-partition/--no-log-partition", help="Glow: log each partition. Default: one line on the plan."),
    ]


class ClassifyFlags(PartitionFlags):
    topk: Annotated[
        int, Option(min=1, help="Classes for each image. With thresholds, 1 gives all that reach theirs.")
    ] = 1
    sort_into: Annotated[
        Path | None, Option(metavar="DIR", help="Copy each image into a folder here, named for its class.")
    ]
    format: Annotated[
        Literal["table", "glow", "csv", "jsonl"] | None,
        Option(help="Default: by the suffix of --output; else glow with any of Glow's flags; else table."),
    ]
    max_images: Annotated[int | None, Option(min=1, help="Glow: stop after this many. Default: all.")]
    num_devices: Annotated[int | None, Option(min=1, help="Glow: the most images in flight on workers.")]
    trace_path: Annotated[Path | None, Option(metavar="FILE", help="Glow: write a Chrome trace.")]
    auto_instrument: Annotated[
        bool | None, Option("--auto-instrument/--no-auto-instrument", help="Glow: trace each layer too.")
    ]


class TrainFlags(PartitionFlags):
    model: Annotated[
        str | None, Option("--model", "--resnet50", metavar="MODEL", help="The model to start from. Default: resnet50.")
    ] = None  # type: ignore[assignment]
    val: Annotated[str | None, Option(metavar="DATA", help="Images to score on. Default: a held-out share.")]
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Default: model.safetensors, or model-2.safetensors and so on.")
    ]
    epochs: Annotated[int | None, Option(help="Passes of fine-tuning; 0 fits only the head. Default: 5 to 20.")]
    batch_size: Annotated[int | None, Option("--batch-size", "--mini-batch", help="The most images in a step.")]
    keep_head: Annotated[bool | None, Option("--keep-head", help="Keep the model's classes and classifier.")]
    replace_classes: Annotated[
        bool, Option("--replace-classes", help="Drop those of a trained model's classes that the data set lacks.")
    ] = False
    group_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Rows with the same value stay on one side of the hold-out.")
    ]
    include_trained: Annotated[
        bool | None, Option("--include-trained", help="Also validate on images that the model has been trained on.")
    ]
    relative_lr: Annotated[
        float | None, Option(help="The peak step, as a share of each layer's weights. Default: up to 0.0008.")
    ]
    progressive: Annotated[
        bool | None, Option("--progressive/--no-progressive", help="Start with small images. Default: on.")
    ]
    calibrate: Annotated[
        bool | None, Option("--calibrate/--no-calibrate", help="Match probabilities to accuracy. Default: on.")
    ]
    blend: Annotated[
        float | None, Option(metavar="SHARE", help="Of the first weights, in the last ones. Default: up to 0.25.")
    ]
    layer_decay: Annotated[float | None, Option(help="A stage's rate, as a share of the next's. Default: 0.5.")]
    momentum: Annotated[float | None, Option(help="Default: 0.9.")]
    weight_decay: Annotated[float | None, Option("--weight-decay", "--l2-decay", help="As in PyTorch's SGD.")]
    nesterov: Annotated[bool | None, Option("--nesterov/--no-nesterov", help="Default: on.")]
    label_smoothing: Annotated[float | None, Option(help="Default: 0.15.")]
    class_weights: Annotated[
        str | None, Option(metavar="WEIGHTS", parse=_class_weights, help="balanced, or as in cat=2,dog=0.5.")
    ]
    augment: Annotated[
        Literal["full", "crop", "none"] | None, Option(help="Random crops and flips (the default), crops, or neither.")
    ]
    val_split: Annotated[float | None, Option(help="The share held out without --val. Default: 0.1.")]
    patience: Annotated[int | None, Option(help="Stop after this many epochs with no better accuracy.")]
    seed: Annotated[int | None, Option(help="Default: 0.")]
    time_limit: Annotated[
        str | None, Option(metavar="TIME", parse=_seconds, help="Stop after this long, as in 90s, 20m or 2h.")
    ]
    verbose: Annotated[bool, Option("--verbose/--no-verbose", help="Log the settings and every step.")]


class EvaluateFlags(Flags):
    include_trained: Annotated[
        bool, Option("--include-trained", help="Also score images that the model was trained on.")
    ] = False
    predictions: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Also write each image's label and prediction.")
    ]
    format: Annotated[
        Literal["table", "json", "csv"] | None, Option(help="Default: by the suffix of --output; else table.")
    ]


class AuditFlags(Flags):
    val: Annotated[str | None, Option(metavar="DATA", help="Validation images, to look for among the others.")]
    output: Annotated[Path | None, Option(metavar="FILE.csv", help="Default: a table on standard output.")]


class EmbedFlags(Flags):
    output: Annotated[Path, Option(metavar="FILE", help="NAME.npy; the paths go to NAME.paths.txt.")] = Path(
        "embeddings.npy"
    )


class ServeFlags(Flags):
    name: Annotated[str | None, Option(help="The model's name in /v2/models/NAME. Default: from --model.")]
    host: Annotated[str, Option(help="The address to listen on; 0.0.0.0 is every one.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8000
    allow_origin: Annotated[
        list[str] | None,
        Option(metavar="URL", help="A web site that may call the server, or the server's URL at a proxy. Repeatable."),
    ]
    no_key: Annotated[bool, Option(help="Listen on another address than loopback without RESRUN_API_KEY.")] = False
    max_body: Annotated[
        str | None, Option(metavar="SIZE", help="The largest request. Default: 64MB, or less in a small budget.")
    ]
    max_queue: Annotated[
        int | None, Option(min=1, help="Images in flight before 503. Default: 128, or 8 for each thread.")
    ]
    body_timeout: Annotated[
        float, Option(min=0.1, max=3600, metavar="SECONDS", help="The time that a client has to send a request.")
    ] = 30


class PlanFlags(PartitionFlags):
    train: Annotated[bool, Option("--train", help="Plan training, not classifying.")] = False
    images: Annotated[int, Option(min=1, help="How many images the run has.")] = 1000
    classes: Annotated[int | None, Option(min=1, max=10**6, help="Of the new head. Default: the model's.")]
    batch_size: Annotated[int | None, Option(min=1, help="As the run's.")]


class ExportFlags(Flags):
    output: Annotated[Path, Option(metavar="FILE", help="Its suffix gives the format: .onnx or .safetensors.")]


class QuantizeFlags(Flags):
    output: Annotated[Path, Option(metavar="FILE", help="The int8 model: NAME.safetensors.")]
    keep_float: Annotated[
        list[str] | None, Option(metavar="LAYERS", help="Layers or stages to leave in float32, as in layer1,layer2.0.")
    ]


class ProfileFlags(Flags):
    paths: Annotated[
        list[str] | None, Argument(metavar="[PATH]...", help="Images, or folders of them. Default: seeded noise.")
    ]
    train: Annotated[bool, Option("--train", help="Time a training step, not classifying.")] = False
    batch_size: Annotated[int | None, Option(min=1, max=4096, help="Default: 1, or 16 for training.")]
    rounds: Annotated[int, Option(min=1, max=10_000, help="Each time is the median of this many runs.")] = 7


class VerifyFlags(Flags):
    image: Annotated[str | None, Argument(help="The picture to run. Default: seeded noise.")]
    fresh: Annotated[bool, Option("--fresh", help="Use seeded random weights, and download nothing.")] = False
