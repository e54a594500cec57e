"""The built-in source of data: masks from chip layouts, and SEM images of them."""
