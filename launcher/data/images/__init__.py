"""The images in the data: finding and decoding them, and turning them into tokens with the model's processor."""
