"""Image classifiers: ResNet-18 and AlexNet, on the layers and runtimes of `ce_models`."""
