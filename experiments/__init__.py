"""Each table or figure is measured by one module. The notebooks read its results with `store.load` and draw them."""
