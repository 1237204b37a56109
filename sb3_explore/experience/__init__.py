"""The boundary between collecting and learning: recording steps, storing them with named columns, and sampling them."""
