"""Fixed data: tensors, folders of images, stored transitions and Minari's data sets."""
