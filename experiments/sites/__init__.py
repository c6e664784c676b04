"""The camera preset on sites that it was not trained on. `docs/camera.md` lists the commands."""
