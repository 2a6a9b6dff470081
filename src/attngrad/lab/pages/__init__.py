"""One module a page. Each has `compute(form)`, which calls the library and returns what the page shows."""
