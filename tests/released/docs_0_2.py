"""The Python of version 0.2's README, start page and how-tos. It must keep running, so change nothing that it calls.

Each function is one page, with its own assertions."""

from dataclasses import dataclass

import matplotlib.pyplot as plt
import torch
from torch import nn
from torchvision.transforms import Normalize

import probadv
from probadv.core.images import example_photos, tile
from probadv.core.rejection import Draws
from probadv.distances.transforms import TPS, Geometric, Rotate, Shift, Transform


def readme_and_start_page():
    model = probadv.load_classifier("mnist-madry")
    digits, labels = probadv.example_digits()
    result = probadv.attack(model, digits, labels, target=8, judge=probadv.load_classifier("mnist-auxiliary"))
    result.save("out/")
    assert (model(result.images).argmax(1) == 8).all()
    result.plot()
    plt.show()
    print(result)


def readme_photo():
    result = probadv.attack(probadv.load_classifier("timm/resnet18.a1_in1k"), example_photos()[:1])
    print(result)


def start_page_photos():
    result = probadv.attack(probadv.load_classifier("timm/resnet18.a1_in1k"), example_photos()[:2], target=1)
    assert result.success.all()
    result.plot()
    plt.show()


def own_model():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 16, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(256, 5))
    model = nn.Sequential(Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), network)

    images = example_photos()[:, :, 80:128, 80:144]
    result = probadv.attack(model, images)
    assert (model(result.images).argmax(1) != model(images).argmax(1)).all()
    print(result, result.already_wrong, result.own_target, result.success)


def own_transformations():
    model = probadv.load_classifier("mnist-madry")
    digits, labels = probadv.example_digits()

    rigid = probadv.attack(model, digits, labels, distance=probadv.Warp(transform=Rotate(0.2) >> Shift(0.1)))
    print(rigid)
    tile(torch.cat([digits, rigid.images]))

    @dataclass(frozen=True)
    class Slant(Geometric):
        sigma: float = 0.15

        def source(self, points, z, size):
            across, down = points.unbind(1)
            return torch.stack([across + self.sigma * z * down, down], 1)

    class Dim(Transform):
        def apply(self, x, z):
            return (x * (1 + 0.4 * z.tanh()).view(-1, 1, 1, 1)).clamp(max=1)

    italic = Slant() >> TPS(0.05) >> Dim()
    assert torch.allclose(italic.apply(digits, torch.zeros(10, italic.dim)), digits, atol=1e-4)
    tile(italic.apply(digits, 2 * torch.randn(10, italic.dim, generator=torch.Generator().manual_seed(0))))

    result = probadv.attack(model, digits, labels, distance=probadv.Warp(transform=italic))
    assert result.success.all()
    tile(result.images)


def own_distance():
    @dataclass(frozen=True, kw_only=True)
    class NearStrokes(probadv.EnergyDistance):
        def energy(self, x, x_ori):
            near = torch.nn.functional.max_pool2d(x_ori, 3, 1, 1)
            return ((0.45 - 0.43 * near) * (x - x_ori).square()).sum((1, 2, 3))

    model = probadv.load_classifier("mnist-madry")
    digits, labels = probadv.example_digits()
    result = probadv.attack(model, digits, labels, distance=NearStrokes())
    assert result.success.all()
    tile(torch.cat([digits, result.images]))

    class WholePixels(probadv.Distance):
        def sample(self, chains):
            moves = [(down, across) for down in range(-4, 5) for across in range(-4, 5)]
            images = torch.stack([chains.x_ori.roll(move, (2, 3)) for move in moves])
            lengths = images.new_tensor(moves).norm(dim=1, keepdim=True)
            return Draws(images, lengths.expand(-1, len(chains.x_ori)))

    shifted = probadv.attack(model, digits, labels, distance=WholePixels())
    assert torch.equal(model(shifted.images).argmax(1) != labels, shifted.success) and shifted.success.any()
    print(shifted)
    tile(shifted.images)

    probadv.AnchoredDiffusion(prior="google/ddpm-cifar10-32")
    probadv.Diffusion.paper("256x256_diffusion.pt")  # the authors' settings
