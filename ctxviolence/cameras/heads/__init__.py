"""The kinds of camera model. `backbones.presets` says which one a recipe has."""
