"""ResNet, Wide ResNet, ResNeXt and ResNet-D."""
