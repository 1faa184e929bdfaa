"""Time networks that are not ResNets beside PyTorch, as speed.py does. Needs `pip install '.[benchmark]'`.

The cases are StyleGAN2's modulated convolution, plain and transposed, and a network with one huge dense layer.
"""

import argparse
import tempfile
import warnings
from functools import partial

import numpy as np
from speed import Run, race_in_processes

import resrun

STYLEGAN = {"conv2d": {"padding": 1, "groups": 8}, "conv_transpose2d": {"stride": 2, "groups": 8}}


def noise(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    return [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]


def with_pytorch(function: object, *arrays: np.ndarray) -> Run:
    import torch

    return partial(torch.inference_mode()(function), *map(torch.from_numpy, arrays))


def layer(name: str, ours: bool) -> Run:
    arrays = noise((1, 4096, 4, 4), (4096, 512, 3, 3))
    if ours:
        return partial(getattr(resrun.functional, name), *arrays, **STYLEGAN[name])
    import torch

    return with_pytorch(partial(getattr(torch, name), **STYLEGAN[name]), *arrays)


def modulated(name: str) -> object:
    import torch

    class Modulated(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            torch.manual_seed(0)
            self.weight, self.affine = torch.nn.Parameter(torch.randn(1, 512, 512, 3, 3)), torch.nn.Linear(512, 512)

        def forward(self, x: torch.Tensor, style: torch.Tensor) -> torch.Tensor:
            weight = self.weight * self.affine(style).view(8, 1, 512, 1, 1)
            weight = weight * torch.rsqrt(weight.pow(2).sum([2, 3, 4], keepdim=True) + 1e-8)
            weight = weight if name == "conv2d" else weight.transpose(1, 2)
            return getattr(torch, name)(x.view(1, 4096, 4, 4), weight.reshape(4096, 512, 3, 3), **STYLEGAN[name])

    return Modulated().eval()


def block(name: str, file: str | None) -> Run:
    x, style = noise((8, 512, 4, 4), (8, 512))
    if file is None:
        return with_pytorch(modulated(name), x, style)
    model = resrun.load(file)
    return lambda: model.run({"x": x, "style": style})["y"]


def wide_dense(nn: object) -> object:
    layers = nn.Conv2d(3, 64, 11, stride=4), nn.ReLU(), nn.MaxPool2d(5, 1, 2), nn.Flatten(), nn.Linear(186624, 1008)
    return nn.Sequential(*layers)


def network(file: str, ours: bool) -> Run:
    (x,), model = noise((128, 3, 224, 224)), resrun.load(file)
    if ours:
        return partial(model, x)
    import torch

    net = wide_dense(torch.nn)
    net.load_state_dict({name: torch.from_numpy(tensor) for name, tensor in model.state_dict().items()})
    x = x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)  # channels-last, which is twice as fast there
    return with_pytorch(net.to(memory_format=torch.channels_last), x)


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds

    def race(title: str, ours: partial, theirs: partial, images: int = 1) -> None:
        print(title, flush=True)
        race_in_processes({"resrun": ours, "PyTorch": theirs}, rounds, images)

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for name in STYLEGAN:
            race(f"functional.{name}", partial(layer, name, True), partial(layer, name, False))
            file, inputs = f"{folder}/{name}.onnx", tuple(map(torch.from_numpy, noise((8, 512, 4, 4), (8, 512))))
            torch.onnx.export(
                modulated(name), inputs, file, input_names=["x", "style"], output_names=["y"], dynamo=False
            )
            race(f"{name} with its modulation, from ONNX", partial(block, name, file), partial(block, name, None))
        files = f"{folder}/wide.safetensors", f"{folder}/wide.onnx"
        for file in files:
            resrun.create(wide_dense(resrun.nn)).save(file)
            title = f"the wide dense network, from {file.rpartition('/')[2]}"
            race(title, partial(network, file, True), partial(network, files[0], False), images=128)


if __name__ == "__main__":
    main()
