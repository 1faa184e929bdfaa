"""A ResNet as a PyTorch user would write it, shaped by its weights. Run alone, it classifies images.

python scripts/benchmarks/torch_resnet.py HUB_ID IMAGE
python scripts/benchmarks/torch_resnet.py HUB_ID LIST.txt WORKERS
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

BATCH = 8  # as fast as any from 2 to 32


def conv_and_norm(weight: torch.Tensor, inputs: int, stride: int) -> tuple[nn.Module, nn.Module]:
    outputs, group_inputs, kernel, _ = weight.shape
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=inputs // group_inputs, bias=False)
    return conv, nn.BatchNorm2d(outputs)


class Block(nn.Module):
    def __init__(self, state: dict[str, torch.Tensor], name: str, channels: int, stride: int) -> None:
        super().__init__()
        shortcut = state.get(f"{name}.downsample.0.weight")
        self.downsample = (
            nn.Identity() if shortcut is None else nn.Sequential(*conv_and_norm(shortcut, channels, stride))
        )
        self.pairs = []
        for number in 1, 2, 3:
            if (weight := state.get(f"{name}.conv{number}.weight")) is not None:
                strided = weight.shape[-1] == 3  # the first 3x3 takes the stride
                self.pairs.append(conv_and_norm(weight, channels, stride if strided else 1))
                self.add_module(f"conv{number}", self.pairs[-1][0])
                self.add_module(f"bn{number}", self.pairs[-1][1])
                channels, stride = len(weight), 1 if strided else stride
        self.channels = channels

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for conv, norm in self.pairs[:-1]:
            y = torch.relu_(norm(conv(y)))
        conv, norm = self.pairs[-1]
        return torch.relu_(norm(conv(y)).add_(self.downsample(x)))


def load(path: str) -> nn.Module:
    state, net = load_file(path), nn.Sequential()
    with torch.device("meta"):  # no time goes on random weights that are about to be replaced
        net.conv1, net.bn1 = conv_and_norm(state["conv1.weight"], 3, 2)
        net.relu, net.maxpool, channels = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1), len(state["conv1.weight"])
        for stage in 1, 2, 3, 4:
            layer = nn.Sequential()
            while f"{(name := f'layer{stage}.{len(layer)}')}.conv1.weight" in state:
                layer.append(Block(state, name, channels, 2 if stage > 1 and not len(layer) else 1))
                channels = layer[-1].channels
            net.add_module(f"layer{stage}", layer)
        net.avgpool, net.flatten, net.fc = (
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(channels, len(state["fc.bias"])),
        )
    net.load_state_dict(state, assign=True)
    return net.eval()


def read_photo(path: str) -> np.ndarray:
    """Normalised (3, 224, 224)."""
    picture = Image.open(path).convert("RGB")
    picture = picture.resize([235 * side // min(picture.size) for side in picture.size], Image.Resampling.BICUBIC)
    x, y = (round((side - 224) / 2) for side in picture.size)
    pixels = np.asarray(picture)[y : y + 224, x : x + 224] / 255
    return ((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(2, 0, 1).astype(np.float32)


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        return read_photo(self.paths[index])


if __name__ == "__main__":
    from huggingface_hub import try_to_load_from_cache

    model = load(try_to_load_from_cache(sys.argv[1], "model.safetensors"))
    paths, workers = [sys.argv[2]], 0
    if len(sys.argv) > 3:
        paths, workers = Path(sys.argv[2]).read_text().splitlines(), int(sys.argv[3])
        model = model.to(memory_format=torch.channels_last)
        torch.set_flush_denormal(True)
    with torch.inference_mode():
        for batch in torch.utils.data.DataLoader(Photos(paths), BATCH, num_workers=workers):
            print(*model(batch).argmax(1).tolist(), sep="\n")
