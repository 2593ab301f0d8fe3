"""The measurements of `ce bench`."""
