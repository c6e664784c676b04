"""Using a trained model: on clips, on recordings and on live streams."""
