"""Gets the bytes of the images that rows name, from where the settings allow."""
