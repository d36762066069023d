"""Drawing pictures that can be drawn again: what `mmdit sample` and the page of `mmdit demo` share."""
