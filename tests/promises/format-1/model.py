import torch
from torch import nn


def classifier():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3))
    nn.utils.vector_to_parameters(torch.arange(39.0) % 7 / 64, model.parameters())
    return model


def segmenter():
    return nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2))
