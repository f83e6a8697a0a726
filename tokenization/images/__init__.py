"""Image files, and the places of images in a prompt."""
