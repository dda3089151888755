"""Image formats. `images` decodes all of them, with the help of the modules for single formats."""
