"""Object stores, and the images that go into them."""
