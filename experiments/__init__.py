"""One module for each table or figure. Notebooks call `store.load` on them and draw."""
