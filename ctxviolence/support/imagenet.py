"""The RGB statistics, on a scale of 0 to 1, with which ImageNet networks normalize their input."""

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
