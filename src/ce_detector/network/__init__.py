"""The Faster R-CNN networks, in torch. The int8 CPU runtime is compiled from them."""
