"""Reading a model's pretrained weights, in whatever format they are stored."""
